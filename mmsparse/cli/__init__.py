"""The subcommands of `mmsparse`. Each module has `main(argv) -> int`."""
