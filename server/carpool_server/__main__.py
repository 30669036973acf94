from carpool_server.cli import main

main()
