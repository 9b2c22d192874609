from workshop.frontends.cli import main

main()
