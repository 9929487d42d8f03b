"""A reader for each file format.

    listing.py, layouts.py                find the files under --data, and hand them to a reader of labels
    coco.py, masks.py                     labels in pixels
    vectors.py, geojson.py, ogr.py        labels and areas on the map: any vector file, GeoJSON, and the files of a GIS
    selection.py, tags.py, placement.py   which of their features count, and where on the images these lie
    rasters.py, bands.py                  images
    mosaic.py, pasting.py, tile_names.py  many images as one, and map tiles
    crs.py, pairing.py                    what the readers share

To add a label format, write a function that gives a `Scene` (../records.py) for each image, as `mask_scenes` does.
Then have `_walk` in listing.py collect its files, and `_read` in layouts.py call it. Labels that are `Outlines`
need nothing more to be kept in the index (../index.py).
"""
