"""`boxwood mcp`: a sandbox and a tree's methods as tools. docs/other-tools.md is its manual."""
