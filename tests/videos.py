"""Writes the videos that tests and benchmarks read."""

from fractions import Fraction

import av

MILLISECOND = Fraction(1, 1000)


def write_video(path, images, times=None, turn=(0,), tags=None, form="yuv420p", options=None):
    """H.264 of RGB images, or of PyAV's frames, at 30 a second or at `times` in seconds.

    `turn` is the tag by which a player turns them: degrees anticlockwise, then whether to mirror. `tags` are set on the
    codec, and `options` on the container.
    """
    frames = [x if isinstance(x, av.VideoFrame) else av.VideoFrame.from_ndarray(x.copy(), "rgb24") for x in images]
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream("libx264", 30, options={"crf": "18", "preset": "veryfast", "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, form
        stream.codec_context.time_base = MILLISECOND
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)
        if any(turn):
            stream.set_display_rotation(*turn)
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = round(1000 * (times[number] if times else number / 30)), MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
