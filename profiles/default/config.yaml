# Snakemake reads this by itself, also beside another profile.

# Each stage has a lock that ends with its process, and leaves nothing incomplete. So the same
# command carries on after a SIGKILL.
nolock: true
ignore-incomplete: true

# A stage's record says what it was made from, so Snakemake's own notes are not needed.
rerun-triggers: mtime
