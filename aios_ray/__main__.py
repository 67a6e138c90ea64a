from aios_ray.cli.main import main

main()
