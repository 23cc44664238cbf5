"""Object stores and web servers.

`store` answers for files, through a `client`. `fetcher` reads ahead of a loader, into the cache.
"""
