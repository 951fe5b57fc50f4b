"""Planner rules, one in each file. They run on the host.

A rule recognizes one kind of structure. It returns the kernel for that structure, or rejects the sites by raising
`UnsupportedBlockError` with the reason, and the planner then tries the next rule. A rule raises `ModelError` instead if
no other rule could sample the sites. `planner/blocks.py` lists the order in which the rules are tried.
"""
