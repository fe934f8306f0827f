# The defaults in config/ are this preset.
{}
