from tellback.cli import main

main()
