"""What `--sdm apptainer` must pass into the container.

Snakemake never adds --nv, and it makes the working folder the home, which hides the model cache
and W&B's key. Apptainer reads its options from these variables too.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from drgrpo.config import Config
from drgrpo.config.section import HOME
from drgrpo.config.task_files import objective_files, reward_files, source_files
from drgrpo.errors import UserError

MOVED_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "DRGRPO_KERNEL_CACHE")


def apptainer_environment(configs: list[Config], checkout: Path) -> dict[str, str]:
    image = configs[0].container
    if "://" not in image and not Path(image).exists():
        raise UserError(f"there is no image {image}: run `make sif`, or set container=")
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")).absolute()
    cache.mkdir(parents=True, exist_ok=True)
    netrc = Path(os.environ.get("NETRC", Path.home() / ".netrc")).absolute()
    moved = [Path(os.environ[name]) for name in MOVED_CACHES if name in os.environ]
    environment = {
        "APPTAINER_BIND": _binds([checkout, cache, netrc, *moved, *_user_paths(configs)]),
        "APPTAINERENV_XDG_CACHE_HOME": str(cache),
        f"APPTAINERENV_{HOME}": str(Path.home()),
        "APPTAINERENV_NETRC": str(netrc),
        # The image gives the libraries. The code is the checkout's, which the keys were made from.
        "APPTAINERENV_PYTHONPATH": f"{checkout / 'src'}:{checkout / 'kernels'}",
    }
    return environment | ({"APPTAINER_NV": "1"} if configs[0].gpu else {})


def _user_paths(configs: list[Config]) -> Iterator[Path]:
    for config in configs:
        yield from (Path(config.model), Path(config.data))
        code = reward_files(config.reward) + objective_files(config.update)
        yield from (file.parent for file in code + source_files(config.environment.functions))


def _binds(paths: Iterable[Path]) -> str:
    """The user's own binds, then whichever of `paths` the working folder does not hold."""
    binds = os.environ.get("APPTAINER_BIND", "").split(",")
    for path in paths:
        if path.exists():
            places = (Path(os.path.abspath(path)), path.resolve())  # noqa: PTH100 (keeps links)
            binds += [str(place) for place in places if not place.is_relative_to(Path.cwd())]
    return ",".join(dict.fromkeys(filter(None, binds)))
