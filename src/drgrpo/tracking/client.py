"""Starting a W&B run without a prompt, a long wait or a report to any other host."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from drgrpo.records.files import write_atomically

if TYPE_CHECKING:
    from wandb import Run

PATIENCE_SECONDS = 20
SETTINGS: dict[str, Any] = {
    "init_timeout": PATIENCE_SECONDS,
    "finish_timeout": PATIENCE_SECONDS,
    "finish_timeout_raises": True,
    "reinit": "create_new",
    "silent": True,
    "symlink": False,
    # The record already says what ran and where. W&B's own probes would add host and user names,
    # poll the GPU while it is in use, and ask the cloud's metadata service.
    "console": "off",
    "disable_git": True,
    "host": "",
    "label_disable": True,
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class Workspace:
    """results/RUN/wandb: W&B's files, the group's name, and which records have been uploaded."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder.resolve() / "wandb"

    @property
    def group(self) -> str:
        """The run's name and a random tail, so two people's `gpu` runs stay apart."""
        path = self.folder / "group"
        if not path.exists():
            draft = path.with_name(f".group.{secrets.token_hex(4)}")
            write_atomically(draft, f"{self.folder.parent.name[:64]}-{secrets.token_hex(4)}")
            # Of two stages that start together, only one can make the link.
            try:
                with suppress(FileExistsError):
                    path.hardlink_to(draft)
            except OSError:
                draft.replace(path)
            draft.unlink(missing_ok=True)
        return path.read_text().strip()

    def receipt(self, stage: str, seal: str) -> Path:
        """Exists once this record of the stage is wholly uploaded."""
        return self.folder / "published" / f"{stage}-{seal[:12]}"

    @contextmanager
    def session(self) -> Iterator[None]:
        """W&B reads these from the environment only. It would stage tables in the home folder."""
        wanted = {
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_SILENT": "true",
            "WANDB_DATA_DIR": str(self.folder / "staging"),
            "WANDB_CACHE_DIR": str(self.folder / "cache"),
        }
        added = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                os.environ.pop(name, None)

    def start(
        self, config: dict[str, Any], stage: str, mode: Literal["online", "offline"]
    ) -> "Run":
        import wandb

        # Always a new id: offline, a resumed id would start again at step 0.
        return wandb.init(
            id=secrets.token_hex(6),
            project=os.environ.get("WANDB_PROJECT") or config["wandb"]["project"],
            entity=os.environ.get("WANDB_ENTITY") or config["wandb"]["entity"],
            group=self.group,
            job_type=stage,
            name=f"{config['run']}-{stage}",
            config=config,
            dir=self.folder.parent,
            mode=mode,
            settings=SETTINGS,
        )


def log_in() -> bool:
    """False with no key. Raises when the key is refused or the server does not answer."""
    import wandb

    return wandb.login(prompt=False, verify=True)


def explain(error: Exception) -> str:
    """One line for a log, without the key."""
    text = " ".join(str(error).split()) or type(error).__name__
    if key := os.environ.get("WANDB_API_KEY", "").strip():
        text = text.replace(key, "[key]")
    return text[:300]
