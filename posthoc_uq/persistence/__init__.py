"""Save and load fitted estimators, without pickle."""

from posthoc_uq.persistence.deserializer import load
from posthoc_uq.persistence.serializer import save

__all__ = ["load", "save"]
