# Snakemake applies this profile by itself.

# Stamps already name every change that matters to a stage. With the other triggers, any change of
# config would rerun every stage, since each is handed all the settings.
rerun-triggers: [mtime, software-env]

# Together these let the same command carry on after a SIGKILL. Each stage holds its own lock.
nolock: true
rerun-incomplete: true
