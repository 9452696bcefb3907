from splitfl.cli.main import main

main()
