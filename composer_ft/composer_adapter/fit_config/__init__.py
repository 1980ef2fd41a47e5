"""Describe a fit's configuration, and work out what a change to it means.

Labels and texts are compared with those in saved ledgers, so they are part of the storage format.
"""
