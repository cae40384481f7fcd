"""Speed, memory and model quality beside other libraries. See docs/performance.md."""
