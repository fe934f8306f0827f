"""The stages, what each depends on, and how one is run. Shared by the Snakefile and the CLI."""
