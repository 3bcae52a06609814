"""Read logs as people save them, and check that their episodes are independent."""
