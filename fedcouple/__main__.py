from fedcouple.cli.main import main

main()
