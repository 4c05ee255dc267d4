from tokenreel.cli import main

main()
