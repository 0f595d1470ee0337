"""Embertier as the table behind TensorFlow Recommenders Addons (TFRA).

Importing this package registers the ops, which is all that a parameter server or a serving process
needs.
"""

from embertier.tfra._creator import TableCreator

__all__ = ["TableCreator"]
