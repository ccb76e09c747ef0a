"""`prune`: which layers get which pattern, and the calls of pruners."""
