"""What a user of transformers, 4 or 5, gets from model folders: `read_folders.py FOLDER...`."""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

TEXT = "Ann has  12 apples,\n\n3 pêches and <|im_start|> \\boxed{7} . It 's 日本語."
CHAT = [{"role": "user", "content": TEXT}]


@torch.no_grad()
def read(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    prompt = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=8)
    text = tokenizer.decode(tokens[0], skip_special_tokens=True)
    return {
        "tokens": tokens,
        "logits": model(tokens).logits,
        "text": torch.tensor(list(text.encode())),
    }


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        save_file(read(folder), Path(folder) / "read.safetensors")
    print(transformers.__version__)
