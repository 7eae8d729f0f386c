"""The `tunefleet` command. Read main.py first: it lists the subcommands and their modules.

A subcommand declares its flags, calls into the packages below, and prints the result. It may import
any of them, but imports the heavy ones only inside its function. So `--help` is quick, and the
tracker and the server run in a light install, without the compiler's dependencies.
"""
