import pytest
from hypothesis import given
from hypothesis import strategies as st
from snakemake.cli import parse_config

from drgrpo.config import load
from drgrpo.config.load import from_arguments, load_config, read_settings, to_arguments
from drgrpo.errors import UserError


def nested(form):
    """Nine lines that stand for 9⁹ values."""
    lines = [f"a{n}: &a{n} " + form % ", ".join([f"*a{n - 1}"] * 9) for n in range(1, 10)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(("card", "preset"), [("NVIDIA A10G", "gpu"), (None, "cpu")])
def test_the_gpu_chooses_the_preset_and_the_preset_names_the_run(monkeypatch, card, preset):
    monkeypatch.setattr(load, "gpu_name", lambda: card)
    config = load_config({})
    assert (config.gpu, config.preset, config.run) == (card, preset, preset)


def test_a_gpu_named_on_a_login_node_chooses_the_gpu_preset(monkeypatch):
    monkeypatch.setattr(load, "gpu_name", lambda: None)
    assert load_config({"gpu": "A100"}).preset == "gpu"


def test_an_override_keeps_the_rest_of_its_group_from_the_preset():
    preset = load_config({"preset": "article"})
    changed = load_config({"preset": "article", "update": {"epochs": 5}})
    assert preset.update.kl > 0
    assert changed.update == preset.update.model_copy(update={"epochs": 5})


def test_snakemakes_strings_become_what_they_spell():
    pairs = ["run=7", "prompt={chat: false}", "update={kl: 0.04, importance_cap: null}"]
    config = load_config(parse_config(pairs))
    assert (config.run, config.prompt.chat) == ("7", False)
    assert (config.update.kl, config.update.importance_cap) == (0.04, None)


def test_a_rate_that_yaml_reads_as_text_is_a_number(tmp_path):
    (tmp_path / "a.yaml").write_text("update:\n  learning_rate: 3e-6\n")
    assert load_config(read_settings(tmp_path / "a.yaml")).update.learning_rate == 3e-6


@pytest.mark.parametrize("name", ["1.10", "007", "1e3", "2026-12-26", "2026-13-45", "no", "1_000"])
def test_a_name_in_a_file_stays_as_it_was_typed(tmp_path, name):
    (tmp_path / "a.yaml").write_text(f"run: {name}\ndataset:\n  revision: {name}\n  subset: null")
    config = load_config(read_settings(tmp_path / "a.yaml"))
    assert (config.run, config.dataset.revision, config.dataset.subset) == (name, name, None)


def test_the_gpu_preset_suits_the_model_whatever_its_folder_is_called(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": 49152}')
    qwen = load_config({"preset": "gpu"})
    assert qwen.rollout.max_new_tokens == 512
    for model in ("HuggingFaceTB/SmolLM2-360M-Instruct", str(tmp_path)):
        config = load_config({"preset": "gpu", "model": model, "update.learning_rate": 1})
        assert (config.prompt.template, config.rollout.max_new_tokens) == ("{question}", 320)
        assert (config.update.learning_rate, config.steps) == (1, qwen.steps)


def test_a_models_own_settings_are_laid_over_its_familys():
    small, large = (
        load_config({"preset": "gpu", "model": f"HuggingFaceTB/SmolLM2-{size}-Instruct"})
        for size in ("360M", "1.7B")
    )
    assert large.prompt == small.prompt != load_config({"preset": "gpu"}).prompt
    assert large.update.learning_rate < small.update.learning_rate


def test_pairs_override_files_and_later_files_earlier_ones(tmp_path):
    (tmp_path / "a.yaml").write_text("steps: 1\nseed: 1\nupdate: {kl: 0.1, epochs: 2}\n")
    (tmp_path / "b.yaml").write_text("steps: 2\nseed: 2\n")
    pairs = ["steps=3", "update.epochs=4", "bench.workloads=[small]"]
    config = load_config(from_arguments(pairs, [tmp_path / "a.yaml", tmp_path / "b.yaml"]))
    assert (config.steps, config.seed, config.update.kl, config.update.epochs) == (3, 2, 0.1, 4)
    assert config.bench.workloads == ("small",)


@pytest.mark.parametrize("template", ["{question}", "[INST] {question}", "a=b: {question} # c"])
def test_a_template_on_the_command_line_is_not_read_as_yaml(template):
    assert load_config(from_arguments([f"prompt.template={template}"])).prompt.template == template


@given(st.text(st.characters(exclude_categories=["Cc", "Cs"], include_characters="\n")))
def test_settings_reach_a_stage_as_snakemake_had_them(text):
    overrides = {
        "model": f"./{text}",
        "model_revision": None,
        "steps": 3,
        "prompt": {"template": "{question}" + text},
        "sweep": {"settings": {"update.kl": [0, 0.04]}},
    }
    assert load_config(from_arguments(to_arguments(overrides))) == load_config(overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stpes": 3}, "unknown setting stpes (did you mean steps?)"),
        ({"update": {"learning_rat": 1}}, "(did you mean update.learning_rate?)"),
        ({"learning_rate": 1}, "(did you mean update.learning_rate?)"),
        ({"train": {"steps": 1}}, "unknown setting train.steps (did you mean steps?)"),
        ({"lr": 1}, "unknown setting lr (`drgrpo config` lists them all)"),
        ({"updat": {"kl": 1}}, "(did you mean update?)"),
        ({"steps": -1}, "steps=-1: input should be greater than or equal to 0"),
        ({"rollout.group_size": 10**9}, "rollout.group_size=1000000000: input should be less"),
        ({"rollout": {"prompts": 4096, "group_size": 4096}}, "may be at most 65,536"),
        ({"evaluation.max_new_tokens": 10**9}, "less than or equal to 131072"),
        ({"sweep.seeds": list(range(1001))}, "at most 1,000 runs"),
        ({"update.kl": "nan"}, "update.kl='nan'"),
        ({"update": 3}, "update=3: this is a group of settings"),
        ({"preset": "tpu"}, "preset=tpu: choose one of article, cpu, gpu"),
        ({"run": "reference"}, "committed measurements"),
        ({"run": "Reference"}, "committed measurements"),
        ({"run": "../elsewhere"}, "run='../elsewhere'"),
    ],
)
def test_a_wrong_setting_is_named_in_one_line(overrides, message):
    with pytest.raises(UserError) as error:
        load_config(overrides)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps: 1\nseed: 1\nsteps: 2", "gives steps on lines 1 and 3"),
        ("update: {kl: 1}\nupdate: {clip: 1}", "gives update on lines 1 and 2"),
        ("update.kl: 1\nupdate:\n  kl: 2", "gives update.kl on lines 1 and 3"),
        ("a: &a [*a]", "over 100,000 values"),
        (nested("[%s]"), "over 100,000 values"),
        (nested("{<<: [%s]}"), "over 100,000 values"),
        ("steps: !!int many", "not valid YAML"),
        (f"steps: {'9' * 5000}", "not valid YAML"),
        (None, "cannot read"),
        ("steps: [1", "not valid YAML: "),
        ("steps:\xa01\nseed: 1", "no-break spaces"),
        ("- steps", "must hold settings"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(UserError, match=message) as error:
        read_settings(tmp_path / "mine.yaml")
    assert "mine.yaml" in str(error.value)


def test_a_model_may_be_named_from_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_config({"model": "~/mine"}).model == str(tmp_path / "mine")


def test_nested_aliases_on_the_command_line_are_refused():
    with pytest.raises(UserError, match="sweep holds over 100,000 values"):
        from_arguments([f"sweep={nested('[%s]')}"])


@pytest.mark.parametrize("preset", ["cpu", "gpu", "article"])
def test_the_evaluations_cap_follows_trainings_unless_it_is_set(preset):
    given = {"preset": preset, "rollout.max_new_tokens": 4096}
    assert load_config(given).evaluation.max_new_tokens == 4096
    assert load_config(given | {"evaluation.max_new_tokens": 9}).evaluation.max_new_tokens == 9


def test_the_short_prompt_and_caps_belong_to_the_generated_problems():
    generated, own = (load_config({"preset": "cpu"} | data) for data in ({}, {"data": "my.csv"}))
    assert "one short sentence" in generated.prompt.template
    assert (generated.rollout.max_new_tokens, generated.evaluation.max_new_tokens) == (28, 48)
    assert own.prompt.template == load_config({"preset": "gpu"}).prompt.template
    assert own.rollout.max_new_tokens == own.evaluation.max_new_tokens == 384


@pytest.mark.parametrize("setting", ["template", "system"])
@pytest.mark.parametrize("latex", [r"\boxed{}", r"\frac{a}{b}", r"\text{cm}", r"\rm", r"\approx"])
def test_latex_that_double_quotes_have_mangled_is_refused(tmp_path, setting, latex):
    file = tmp_path / "a.yaml"
    file.write_text(f'prompt:\n  {setting}: "{{question}} Use {latex}"')
    with pytest.raises(UserError, match=f"prompt.{setting} holds the control character"):
        load_config(read_settings(file))
    file.write_text(file.read_text().replace('"', "'"))
    assert latex in getattr(load_config(read_settings(file)).prompt, setting)


def test_a_mangled_stop_string_is_refused():
    with pytest.raises(UserError, match=r"rollout\.stop holds the control character"):
        load_config({"rollout.stop": ["\n\n", "\boxed"]})


def test_a_prompt_may_hold_tabs_and_line_ends():
    template = "Q:\t{question}\r\nA:\n"
    assert load_config({"prompt.template": template}).prompt.template == template
