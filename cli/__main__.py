from siamedge.cli.main import main

main()
