"""What the command line does with a declared tree: reads it from TOML, checks it, and reloads its code."""
