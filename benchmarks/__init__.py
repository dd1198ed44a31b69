"""Speed measurements. They run by hand, outside CI; docs/performance.md has the results."""
