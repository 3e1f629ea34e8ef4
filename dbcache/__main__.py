from dbcache.cli import main

main()
