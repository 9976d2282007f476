"""Weights that anyone has stored: opening them, and finding the average among them.

`opening` turns a path or a state in memory into a `Stored`. `search` defines the words of this
package and explains the search. See [Note: finding the average].
"""
