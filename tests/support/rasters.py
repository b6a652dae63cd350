"""Writers of GeoTIFF and VRT files for tests."""

import warnings

import numpy as np
import rasterio
from rasterio import Affine

UTM = {"crs": "EPSG:32631", "transform": Affine(0.5, 0, 593_000, 0, -0.5, 5_747_000)}


def write_tiff(path, pixels, **profile):
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    count, height, width = bands.shape
    shape = {"count": count, "height": height, "width": width, "dtype": pixels.dtype}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path, "w", **{"driver": "GTiff", **shape, **profile}) as file:
            file.write(bands)
    return path


def write_vrt(path, size, source, source_size, x=0, y=0):
    """Write an 8-bit gray VRT that is nodata except for the file `source` at offset (x, y)."""
    extent = f'xSize="{source_size[0]}" ySize="{source_size[1]}"'
    path.write_text(
        f"""<VRTDataset rasterXSize="{size[0]}" rasterYSize="{size[1]}">
        <VRTRasterBand dataType="Byte" band="1"><NoDataValue>0</NoDataValue><SimpleSource>
        <SourceFilename relativeToVRT="1">{source}</SourceFilename><SourceBand>1</SourceBand>
        <SrcRect xOff="0" yOff="0" {extent}/><DstRect xOff="{x}" yOff="{y}" {extent}/>
        </SimpleSource></VRTRasterBand></VRTDataset>"""
    )
    return path
