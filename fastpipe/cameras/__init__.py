"""Decodes, augments and normalises camera frames, with DALI or with torch."""

from fastpipe.cameras.contact_sheet import save_contact_sheet
from fastpipe.cameras.pipeline import MultiCameraPipeline

__all__ = ["MultiCameraPipeline", "save_contact_sheet"]
