from sensegym.cli.main import main

main()
