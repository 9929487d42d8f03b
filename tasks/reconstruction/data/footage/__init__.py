"""Video files and bare frames, which get their masks once, into the cache.

options.py    the --masks options, and the click or box that chooses an animal
shots.py      where the cuts are, and which frames are kept
following.py  the networks' part: finding the main animal, and following it through a shot
finder.py     a clip's folder of frames and masks in the cache, and what the log says of it
"""
