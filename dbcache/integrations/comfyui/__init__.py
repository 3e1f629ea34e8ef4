"""ComfyUI's nodes. They sit beneath guidance, so they serve any model and guider. ComfyUI is imported as they run."""

from dbcache.integrations.comfyui.nodes import DBCache, DBCacheCalibrate

NODE_CLASS_MAPPINGS = {"DBCache": DBCache, "DBCacheCalibrate": DBCacheCalibrate}
NODE_DISPLAY_NAME_MAPPINGS = {"DBCache": "DBCache", "DBCacheCalibrate": "DBCache Calibrate"}

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "DBCache", "DBCacheCalibrate"]
