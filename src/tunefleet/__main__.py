from tunefleet.cli.main import main

main()
