from gardu.cli.main import main

main()
