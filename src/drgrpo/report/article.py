"""The findings of "Making Dr GRPO go brrr", beside what this run measured at the same size."""

from drgrpo.report.results import Results, Row

# What is compared, the measure, the system before and after, and the article's figure on an A10G.
FINDINGS = (
    (
        "The ladder: static cache and compile",
        "rollout",
        "generate",
        "generate_compiled",
        "4.8× faster",
    ),
    ("The kernel alone, against SDPA", "attention", "sdpa_hf", "drgrpo", "2.2× faster"),
    (
        "The regression: the kernel in generate",
        "rollout",
        "generate_compiled",
        "generate_kernel_naive",
        "almost 3× slower",
    ),
    (
        "The mend: the kernel as a custom op",
        "rollout",
        "generate_compiled",
        "generate_kernel_op",
        "–",
    ),
    ("Our engine, against plain generate", "rollout", "generate", "drgrpo", "–"),
)


def findings(results: Results) -> list[Row]:
    rows = []
    for finding, measure, before, after, article in FINDINGS:
        figures = results.figures(measure).get("small", {})
        if before in figures and after in figures:
            speed = figures[before].value / figures[after].value
            here = f"{speed:.1f}× faster" if speed >= 1 else f"{1 / speed:.1f}× slower"
            rows.append({"finding": finding, "here": here, "article": article, "speed": speed})
    return rows
