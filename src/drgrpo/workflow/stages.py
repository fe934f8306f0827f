"""Every stage: its function, and the stages, settings and code that its results depend on.

A stage also depends on whatever the stages that it needs depend on.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    summary: str
    function: str  # imported only when the stage runs
    needs: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()  # single keys or whole groups
    sources: tuple[str, ...] = ()  # files and folders, as paths of packages
    except_for: tuple[str, ...] = ()  # keys and files, among those, that do not touch its results

    @property
    def uses_gpu(self) -> bool:
        return "gpu" in self.settings


MODEL = ("model", "model_revision")
DEVICE = ("gpu", "kernels")

LOADING = ("drgrpo/model/loading.py", "drgrpo/model/shape.py")
KERNELS = ("drgrpo_kernels", "drgrpo/stages/kernels.py", "drgrpo/rollout/backend.py")
ENGINE = ("drgrpo_kernels", "drgrpo/model", "drgrpo/rollout")
GRADING = ("drgrpo/answers.py", "drgrpo/rewards/checkers.py")
UPDATE = tuple(
    f"drgrpo/train/{name}.py" for name in ("batches", "budget", "head", "ranks", "update")
)

WORKLOADS = "drgrpo/bench/workloads.py"
MICRO = ("drgrpo/bench/micro.py", "drgrpo/bench/scaling.py", "drgrpo/bench/step_profile.py")
LADDER = (
    *LOADING,
    "drgrpo/answers.py",
    "drgrpo/bench",
    "drgrpo/integration/activity.py",
    "drgrpo/integration/guard.py",
    "drgrpo/objective.py",
    "drgrpo/config/presets/article.yaml",
)
PEERS_ONLY = (
    "bench.peers",
    "bench.vllm_python",
    "drgrpo/bench/peers.py",
    "drgrpo/bench/trl_step.py",
)
PACE = ("bench.parallel", "bench.timeout_seconds")

STAGES = {
    "prepare_data": Stage(
        "Read, check and split the problems.",
        "drgrpo.data.prepare:prepare_data",
        settings=("data", "dataset", "prompt", *MODEL),  # the tokenizer counts over-long prompts
        sources=("drgrpo/data", "drgrpo/answers.py", "drgrpo/data/prompts.py", *LOADING),
    ),
    "build_kernels": Stage(
        "Compile the CuTe DSL kernels for the model's shape. Needs no GPU.",
        "drgrpo.stages.kernels:build_kernels",
        settings=(*MODEL, *DEVICE),
        sources=(*KERNELS, *LOADING, WORKLOADS),
    ),
    "verify_kernels": Stage(
        "Check the kernels against fp64 on this GPU.",
        "drgrpo.stages.kernels:verify_kernels",
        needs=("build_kernels",),
        settings=DEVICE,
    ),
    "microbench": Stage(
        "Time the kernels alone, against SDPA and the hardware's limits.",
        "drgrpo.bench.micro:microbench",
        needs=("verify_kernels",),
        settings=(*DEVICE, "bench.workloads", "bench.ladder"),
        sources=(*MICRO, *ENGINE, WORKLOADS, "drgrpo/bench/floors.py", "drgrpo/bench/timer.py"),
    ),
    "time_baseline": Stage(
        "Time rollouts that use none of our kernels.",
        "drgrpo.bench.stages:time_baseline",
        settings=("gpu", "bench"),
        sources=LADDER,
        except_for=(*MICRO, *PEERS_ONLY, *PACE),
    ),
    "time_fused": Stage(
        "Time rollouts and training steps with our kernels.",
        "drgrpo.bench.stages:time_fused",
        needs=("verify_kernels",),
        settings=(*DEVICE, "bench"),
        sources=(*LADDER, *ENGINE, *UPDATE, "drgrpo/integration"),
        except_for=(*MICRO, *PEERS_ONLY, *PACE),
    ),
    "compare_peers": Stage(
        "Time vLLM, TRL and generate_batch on the same workloads.",
        "drgrpo.bench.stages:compare_peers",
        settings=("gpu", "bench"),
        sources=LADDER,
        except_for=(*MICRO, *PACE),
    ),
    "train": Stage(
        "Train the model, carrying on from its last checkpoint.",
        "drgrpo.train.stage:train",
        needs=("prepare_data", "verify_kernels"),
        settings=(
            *MODEL,
            *DEVICE,
            *("steps", "seed", "prompt", "reward", "rollout", "update", "train"),
        ),
        sources=(
            *ENGINE,
            *GRADING,
            "drgrpo/evaluate/rows.py",
            "drgrpo/evaluate/sampling.py",
            "drgrpo/objective.py",
            "drgrpo/data/prompts.py",
            "drgrpo/rewards/scoring.py",
            "drgrpo/train",
            "drgrpo/rewards/functions.py",
        ),
        except_for=(
            "train.checkpoint_every",
            "train.keep_checkpoints",
            "train.resume_after_upgrade",
        ),
    ),
    "evaluate": Stage(
        "Score the model on the test split, before and after training.",
        "drgrpo.evaluate.stage:evaluate",
        needs=("prepare_data", "verify_kernels", "train"),
        settings=(
            *MODEL,
            *DEVICE,
            "seed",
            "prompt",
            "reward.marker",
            "reward.checker",
            "evaluation",
        ),
        sources=("drgrpo/evaluate",),
    ),
    "report": Stage(
        "Write headline.csv, the plots and the HTML report.",
        "drgrpo.report.stage:report",
        needs=(
            *("prepare_data", "build_kernels", "verify_kernels", "train", "evaluate"),
            *("microbench", "time_baseline", "time_fused"),
        ),
        sources=("drgrpo/report",),
    ),
    "sweep": Stage(
        "Summarise the runs over sweep.seeds and sweep.settings.",
        "drgrpo.report.sweep:sweep",
        settings=("sweep",),
        sources=("drgrpo/report/sweep.py", "drgrpo/report/curves.py"),
    ),
    "ablation": Stage(
        "Summarise the runs of Dr. GRPO and of GRPO over sweep.seeds.",
        "drgrpo.report.sweep:ablation",
        settings=("sweep.seeds",),
        sources=("drgrpo/report/sweep.py", "drgrpo/report/curves.py"),
    ),
}

COMPARISONS = ("sweep", "ablation")
# The `ragged` workload has these stages time the trained model on the prepared problems.
TIME_ROLLOUTS = ("time_baseline", "time_fused", "compare_peers")
