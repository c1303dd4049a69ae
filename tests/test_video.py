"Reading, drawing on and writing video, on the awkward files that people really have."

import errno
import pickle
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, islice

import av
import numpy as np
import pytest
from PIL import Image
from rtsp_camera import rtsp_camera

from mqsmot.data.images import Frame, list_images, read_image, to_rgb
from mqsmot.data.scenes import generate_scene
from mqsmot.data.video import TruncatedVideo, Video, read_ahead, without_secrets
from mqsmot.files import InputError
from mqsmot.tracking.drawing import Painter, id_colour
from mqsmot.tracking.video_writer import VideoWriter

FORMATS = [("mp4", "libx264"), ("mov", "mjpeg"), ("mkv", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4")]
FORMATS += [("avi", "libx264"), ("flv", "libx264")]


def noise(frames, width=64, height=48):
    return np.random.default_rng(0).integers(0, 256, (frames, height, width, 3), np.uint8)


def encode(path, images, codec="libx264", *, times=None, sound=0, orientation=None, pixels="yuv420p", aspect=1):
    "Write `images` at 10 fps or at `times`, with `sound` seconds of silence."
    options = {"movflags": "+faststart"} if path.suffix in (".mp4", ".mov") else {}
    with av.open(str(path), "w", options=options) as container:
        if sound:
            audio = container.add_stream("aac", 8000, layout="mono")
        if len(images):
            stream = container.add_stream(codec, 10)
            stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
            stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else pixels
            tick = stream.codec_context.time_base = Fraction(1, 10 if times is None else 1000)
            stream.codec_context.sample_aspect_ratio = Fraction(aspect)
            if orientation:
                stream.set_display_rotation(**orientation)
            for number, image in enumerate(images):
                picture = av.VideoFrame.from_ndarray(image)
                picture.pts, picture.time_base = number if times is None else round(1000 * times[number]), tick
                container.mux(stream.encode(picture))
            container.mux(stream.encode(None))
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode(None))
    return path


def assert_similar(actual, expected, levels=4):
    assert actual.shape == expected.shape and actual.dtype == np.uint8
    assert np.abs(actual.astype(int) - expected).mean() < levels


@pytest.mark.parametrize(("suffix", "codec"), [*FORMATS, ("ts", "libx264"), ("h264", "libx264"), ("wmv", "wmv2")])
def test_whole_videos_give_every_frame_from_time_zero(tmp_path, suffix, codec):
    video = Video(encode(tmp_path / f"café à 12.{suffix}", noise(30), codec))
    assert video.fps == pytest.approx(10) and video.size == (64, 48) and video.length in (30, None)
    for _ in range(2):
        assert [frame.timestamp for frame in video] == pytest.approx(np.arange(30) / 10, abs=1e-3)


@pytest.mark.parametrize("share", [0.3, 0.55, 0.8])
@pytest.mark.parametrize(("suffix", "codec"), FORMATS)
def test_cut_videos_give_their_frames_and_then_say_so(tmp_path, suffix, codec, share):
    path = encode(tmp_path / f"cut.{suffix}", noise(60), codec)
    whole = list(Video(path))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    frames = []
    with pytest.raises(TruncatedVideo) as error:
        frames.extend(Video(path))
    assert 60 * share - 15 < len(frames) < 60 and f"after {len(frames)} frames" in str(error.value)
    np.testing.assert_array_equal(frames[1].image, whole[1].image)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_sound_that_outlasts_the_pictures_is_no_truncation(tmp_path, suffix):
    assert len(list(Video(encode(tmp_path / f"a.{suffix}", noise(10), sound=4)))) == 10


@pytest.mark.parametrize("suffix", ["mp4", "avi"])
def test_a_cut_inside_the_last_frame(tmp_path, suffix):
    path = encode(tmp_path / f"a.{suffix}", noise(10), "mpeg4")
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(TruncatedVideo):
        list(Video(path))


def damage(path, *indices):
    "Overwrite these packets of a video."
    data = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        packets = [(packet.pos, bytes(packet)) for packet in container.demux(video=0)]
    for position, payload in (packets[index] for index in indices):
        start, size = (position, 188) if path.suffix == ".ts" else (data.index(payload, position), len(payload))
        data[start : start + size] = b"\xff" * size
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(("suffix", "codec"), [*FORMATS, ("mp4", "libx265"), ("ts", "mpeg2video")])
def test_a_damaged_packet_costs_one_frame(tmp_path, suffix, codec, caplog):
    images = [frame.image for frame in generate_scene(1, frames=30).frames()]
    frames = dict(Video(damage(encode(tmp_path / f"a.{suffix}", images, codec), 15)).numbered())
    (lost,) = set(range(1, 31)) - set(frames)
    assert max(frames) == 30 and caplog.messages == [f"{tmp_path}/a.{suffix}: skipped frame {lost} (damaged)"]
    assert [frame.timestamp for frame in frames.values()] == pytest.approx([(number - 1) / 10 for number in frames])


@pytest.mark.parametrize("suffix", ["mov", "avi"])
def test_damage_at_the_ends_and_in_a_row(tmp_path, suffix, caplog):
    video = Video(damage(encode(tmp_path / f"a.{suffix}", noise(10), "mjpeg"), 0, 4, 5, 9))
    assert {number: round(frame.timestamp, 3) for number, frame in video.numbered()} == {
        number: (number - 1) / 10 for number in (2, 3, 4, 7, 8, 9)
    }
    assert [line.split("skipped ")[1] for line in caplog.messages] == [
        f"{which} (damaged)" for which in ("frame 1", "frames 5 to 6", "frame 10")
    ]
    with pytest.raises(TruncatedVideo, match="after 4 frames .the rest is damaged"):
        list(Video(damage(encode(video.path, noise(10), "mjpeg"), *range(4, 10))))


def test_a_recording_may_start_between_key_frames(tmp_path):
    recording = encode(tmp_path / "a.ts", noise(20)).read_bytes()
    (tmp_path / "a.ts").write_bytes(recording[len(recording) // 376 * 188 :] + recording)
    assert len(list(Video(tmp_path / "a.ts"))) >= 20


def test_a_clip_trimmed_without_encoding_is_no_truncation(tmp_path):
    path = encode(tmp_path / "a.mp4", noise(30), times=np.arange(-10, 20) / 10)  # MP4 hides what precedes time 0
    assert len(list(Video(path))) == 20


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_frame_rate(tmp_path, suffix):
    times = [5, 5.033, 5.1, 5.6, 5.64, 7, 7.1, 9]
    video = Video(encode(tmp_path / f"a.{suffix}", noise(8), times=times))
    assert [frame.timestamp + 5 for frame in video] == pytest.approx(times)
    assert [number for number, _ in video.numbered()] == list(range(1, 9))


def test_joined_recordings_keep_one_size_and_one_clock(tmp_path):
    parts = [encode(tmp_path / f"{width}.ts", noise(10, width)).read_bytes() for width in (64, 96)]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    frames = list(Video(tmp_path / "joined.ts"))
    assert {frame.image.shape for frame in frames} == {(48, 64, 3)}
    assert [frame.timestamp for frame in frames] == pytest.approx(np.arange(20) / 10)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_orientation_metadata(tmp_path, degrees, mirrored):
    image = np.zeros((48, 64, 3), np.uint8)
    image[:16, :32] = 255
    video = Video(encode(tmp_path / "a.mov", [image], orientation={"degrees": degrees, "hflip": mirrored}))
    expected = np.rot90(image, degrees // 90)[:, :: -1 if mirrored else 1]
    (frame,) = video
    assert_similar(frame.image, expected)
    assert video.size == expected.shape[1::-1] and frame.image.flags.c_contiguous and frame.image.flags.writeable


@pytest.mark.parametrize(
    ("width", "height", "pixels"),
    [(2, 2, "yuv420p"), (33, 57, "yuv444p"), (50, 30, "yuv420p10le"), (50, 30, "gray"), (3840, 2160, "yuv420p")],
)
def test_sizes_and_pixel_formats(tmp_path, width, height, pixels):
    image = np.full((height, width, 3), 90, np.uint8)
    (frame,) = Video(encode(tmp_path / "a.mkv", [image], "ffv1", pixels=pixels))
    assert_similar(frame.image, image)


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("gone.mp4", lambda path: None, "No such file"),
        ("folder.mp4", lambda path: path.mkdir(), "a folder"),
        ("empty.mp4", lambda path: path.touch(), "empty"),
        ("notes.txt", lambda path: path.write_text("1,1,10,10,20,40\n" * 500), "not a video"),
        ("notes.mp4", lambda path: path.write_text("<html>Not found</html>"), "not a video"),
        ("noise.avi", lambda path: path.write_bytes(noise(3).tobytes()), "not a video"),
        ("song.m4a", lambda path: encode(path, [], sound=1), "only sound"),
        ("photo.jpg", lambda path: Image.new("RGB", (8, 8)).save(path), "still image"),
        ("photo.png", lambda path: Image.new("RGB", (8, 8)).save(path), "still image"),
        ("photo.mp4", lambda path: Image.new("RGB", (8, 8)).save(path, "PNG"), "still image"),
        ("header.mp4", lambda path: path.write_bytes(encode(path, noise(9)).read_bytes()[:1200]), "no frame"),
    ],
)
def test_what_is_no_video_gets_one_line(tmp_path, name, make, cause):
    make(tmp_path / name)
    with pytest.raises(InputError) as error:
        Video(tmp_path / name)
    source, reason = str(error.value).split(": ", 1)
    assert source.endswith(name) and cause in reason and "\n" not in reason


def test_a_colon_in_a_name_is_no_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with VideoWriter("door12:30.mp4", 10) as writer:
        writer.write(Frame(noise(1)[0], 0))
    assert len(list(Video("door12:30.mp4"))) == 1


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_stream_on_loopback(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    encode(tmp_path / "camera.ts", noise(20))
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as address:
        assert len(list(Video(f"{address}/camera.ts"))) == 20
        with pytest.raises(InputError, match="404"):
            Video(f"{address}/other.ts")


def test_a_stream_that_goes_quiet_ends_as_truncated(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("mqsmot.data.video._PATIENCE", 1.0)
    recording = encode(tmp_path / "camera.ts", noise(100)).read_bytes()

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + recording)
                self.rfile.read()  # silent until the viewer hangs up

    frames = []
    with serving(Camera) as address, pytest.raises(TruncatedVideo, match="went quiet"):
        frames.extend(Video(address))
    assert len(frames) > 80


def test_rtsp_comes_over_tcp_with_its_password(tmp_path):
    recording = encode(tmp_path / "camera.ts", [np.full((48, 64, 3), 5 * n, np.uint8) for n in range(40)])
    with rtsp_camera(recording.read_bytes(), "me:secret") as (host, transports):
        frames = list(islice(Video(f"rtsp://me:secret@{host}/door"), 30))
        with pytest.raises(InputError, match=f"^rtsp://{host}/door: .*401") as error:
            Video(f"rtsp://me:{'mis' + 'taken'}@{host}/door")
    assert [frame.image.mean() for frame in frames] == pytest.approx(np.arange(30) * 5, abs=3)
    assert len(transports) == 1 and transports[0].startswith("RTP/AVP/TCP")  # UDP was not even tried
    assert "mistaken" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    "address",
    ["me:hush@{}/a", "me:hu/sh#hush?hush@hush@{}/a", "{}/a?pwd=hush", "{}/a?pwd=hush@hush", "{}/user=me_pwd=hush.sdp"],
)
def test_no_password_is_shown(address):
    assert "hush" not in without_secrets("rtsp://" + address.format("camera.invalid:554"))


@pytest.mark.parametrize("wakes", [True, False])
def test_a_mac_s_camera(wakes, tmp_path, monkeypatch):
    recording, really_open = encode(tmp_path / "camera.mkv", noise(5), "mjpeg"), av.open

    class Camera:
        "As FFmpeg's avfoundation.m behaves: it refuses the default rate, and has EAGAIN to say between frames."

        def __init__(self, location, format, container_options, **_):
            assert (location, format, container_options) == ("0", "avfoundation", {"framerate": "30"})
            self.container, self.delivered = really_open(str(recording)), 0

        def __getattr__(self, name):
            return getattr(self.container, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.container.close()

        def demux(self):
            if wakes or self.delivered < 2:
                self.delivered += 1
                yield (packet := next(self.container.demux()))
                if not packet.size:
                    return
            raise av.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("av.open", Camera)
    if wakes:
        assert len(list(Video("webcam:0"))) == 5
    else:
        monkeypatch.setattr("mqsmot.data.video._PATIENCE", 0.05)
        with pytest.raises(TruncatedVideo, match="after 2 frames .it went quiet"):
            list(Video("webcam:0"))


def save_deep(path, grey, colour):
    if not colour:
        return Image.fromarray(grey).save(path)
    codec = av.CodecContext.create({".tif": "tiff", ".pgm": "ppm"}.get(path.suffix, "png"), "w")
    codec.height, codec.width = grey.shape
    codec.pix_fmt, codec.time_base = "rgb48le" if path.suffix == ".tif" else "rgb48be", Fraction(1)
    picture = av.VideoFrame.from_ndarray(np.dstack([grey] * 3), "rgb48le")
    return path.write_bytes(bytes([*codec.encode(picture), *codec.encode(None)][0]))


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_folder_of_deep_frames_has_one_scale(tmp_path, bits, suffix, colour):
    levels = [[0, 3], [10, 40], [100, 255], [0, 0]]  # only the third frame shows the depth
    for number, row in enumerate(levels):
        save_deep(tmp_path / f"{number}.{suffix}", np.array([row], np.uint16) << (bits - 8), colour)
    assert [read_image(path)[0, :, 1].tolist() for path in list_images(tmp_path)] == levels


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_deep_photograph_is_turned_once(tmp_path, suffix):
    exif, grey = Image.Exif(), np.arange(6, dtype=np.uint16).reshape(2, 3)
    exif[0x0112] = 6
    Image.fromarray(grey).save(tmp_path / f"a.{suffix}", exif=exif)
    assert_similar(read_image(tmp_path / f"a.{suffix}")[..., 0], np.rot90(grey, -1), levels=1)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_files_keep_their_brightness(tmp_path, suffix):
    Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16)).save(tmp_path / f"a.{suffix}")
    assert read_image(tmp_path / f"a.{suffix}").tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_image_modes(mode):
    image = Image.new("RGB", (3, 2))
    image.putpixel((2, 0), (255, 255, 255))
    np.testing.assert_array_equal(to_rgb(image.convert(mode)), np.array(image), strict=True)


@pytest.mark.parametrize(
    "array",
    [np.zeros((3, 20, 20)), np.zeros((0, 4, 3)), np.zeros((4, 4), int), np.full((4, 4), np.nan), None, "a.jpg"],
)
def test_doubtful_arrays_are_refused(array):
    with pytest.raises(InputError):
        to_rgb(array)


def test_photographs_are_upright_and_bad_ones_are_named(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag: a quarter turn clockwise
    Image.fromarray(noise(1)[0]).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").shape == (64, 48, 3)

    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:1000])
    (tmp_path / "text.jpg").write_text("hello")
    for name, cause in [("cut.jpg", "truncated"), ("text.jpg", "not an image"), ("gone.jpg", "No such file")]:
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_image(tmp_path / name)


def test_folders_mix_numbers_and_words(tmp_path):
    names = ["2.jpg", "010.JPEG", "cam1_9.png", "Cam1_10.png", "cam2_1.png"]
    for name in [*names, ".DS_Store", "Thumbs.db"]:
        (tmp_path / name).touch()
    (tmp_path / "more.png").mkdir()
    assert [path.name for path in list_images(tmp_path)] == names


def test_read_ahead_is_bounded_and_stops_with_its_consumer():
    made, closed, ahead = [], threading.Event(), threading.Event()

    def endless():
        try:
            for number in count():
                made.append(threading.current_thread())
                if number == 3:
                    ahead.set()
                yield number
        finally:
            closed.set()

    source = endless()
    for _ in read_ahead(source, depth=3):
        assert ahead.wait(30)
        break
    assert len(made) == 4 and closed.is_set() and not made[0].is_alive()


def test_an_abandoned_reader_lets_python_exit_and_nothing_imports_torch():
    script = """
import itertools, sys
import mqsmot.data.demo, mqsmot.data.scenes, mqsmot.tracking.drawing, mqsmot.tracking.video_writer
reader = mqsmot.data.video.read_ahead(itertools.count())
next(reader)
assert not {"torch", "cv2"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("fps", [0.5, 6, 30000 / 1001, 240])
@pytest.mark.parametrize(("width", "height"), [(1, 1), (33, 58), (1280, 720)])
def test_written_video_is_what_browsers_play(tmp_path, fps, width, height):
    path, image = tmp_path / "new folder" / "é.mp4", np.full((height, width, 3), (20, 200, 90), np.uint8)
    with VideoWriter(path, fps) as writer:
        for number in range(4):
            writer.write(Frame(image, number / fps))
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    assert list(path.parent.glob("[!.]*")) == [path] and Video(path).fps == pytest.approx(fps, rel=1e-3)
    frames = list(Video(path))
    assert len(frames) == 4
    assert_similar(frames[-1].image[:height, :width], image)


def test_the_writer_takes_repeated_times_views_and_changing_sizes(tmp_path):
    with VideoWriter(tmp_path / "a.mp4", 10) as writer:
        for image in (noise(1)[0], noise(1)[0, ::-1, :, ::-1], noise(1, 31, 90)[0]):
            writer.write(Frame(image, 0))
    assert [frame.image.shape for frame in Video(tmp_path / "a.mp4")] == [(48, 64, 3)] * 3


def test_a_writer_that_fails_or_gets_nothing_spoils_nothing(tmp_path):
    with VideoWriter(path := tmp_path / "a.mp4", 10) as writer:
        writer.write(Frame(noise(1)[0], 0))
    (theirs := tmp_path / "theirs.mp4").write_text("footage")
    before = sorted(tmp_path.iterdir()), path.read_bytes()
    with VideoWriter(path, 10):
        pass
    for target, width, cause in [
        (path / "b.mp4", 2, "cannot write"),
        (path, 40_000, "cannot write"),
        (theirs, 2, "overwrite"),
    ]:
        with pytest.raises(InputError, match=cause), VideoWriter(target, 10) as writer:
            writer.write(Frame(np.zeros((2, width, 3), np.uint8), 0))
    assert (sorted(tmp_path.iterdir()), path.read_bytes()) == before and theirs.read_text() == "footage"


def rewrite(source, path, first=0):
    with VideoWriter(path, source.fps, source) as writer:
        for frame in islice(source, first, None):
            writer.write(frame)
    return path


@pytest.mark.parametrize(("degrees", "shape"), [(0, Fraction(8, 3)), (90, Fraction(3, 8))])
def test_a_film_keeps_its_shape(tmp_path, degrees, shape):
    source = Video(encode(tmp_path / "a.mp4", noise(3), aspect=2, orientation={"degrees": degrees}))
    with av.open(str(rewrite(source, tmp_path / "b.mp4"))) as container:
        assert container.streams.video[0].display_aspect_ratio == shape and not container.streams.audio


def with_a_beep(path, codec, rate, delay=0):
    "Three seconds of film with a beep from 2 to 2.5, on a clock that starts at `delay`."
    time = np.arange(3 * rate) / rate
    wave = (np.sin(2 * np.pi * 440 * time) * ((time > 2) & (time < 2.5)) * 20_000).astype(np.int16)
    with av.open(str(path), "w") as container:
        video, audio = (
            container.add_stream("libx264", 10, width=64, height=48),
            container.add_stream(codec, rate, {"aac_coder": "twoloop"} if codec == "aac" else {}, layout="mono"),
        )
        for number, (image, part) in enumerate(zip(noise(30), wave.reshape(30, 1, -1), strict=True), 10 * delay):
            picture, samples = av.VideoFrame.from_ndarray(image), av.AudioFrame.from_ndarray(part, "s16", "mono")
            picture.pts, samples.pts, samples.sample_rate = number, number * rate // 10, rate
            samples.time_base = Fraction(1, rate)
            container.mux(video.encode(picture) + audio.encode(samples))
        container.mux(video.encode(None) + audio.encode(None))
    return path


def beep_of(path):
    "When the beep starts and ends."
    with av.open(str(path)) as container:
        loud = [each.time for each in container.decode(audio=0) if np.abs(each.to_ndarray()).max() > 0.2]
    return pytest.approx((loud[0], loud[-1]), abs=0.06)


@pytest.mark.parametrize("first", [0, 15])
@pytest.mark.parametrize(
    ("suffix", "codec", "rate", "delay"),
    [("mp4", "aac", 44_100, 0), ("mov", "pcm_mulaw", 8000, 0), ("mkv", "libopus", 48_000, 0), ("ts", "mp2", 48_000, 7)],
)
def test_a_film_keeps_its_sound_in_step(tmp_path, suffix, codec, rate, delay, first):
    film = rewrite(Video(with_a_beep(tmp_path / f"a.{suffix}", codec, rate, delay)), tmp_path / "b.mp4", first)
    assert beep_of(film) == (2 - first / 10, 2.5 - first / 10) and len(list(Video(film))) == 30 - first


def test_the_painter_takes_any_box_on_any_frame():
    boxes = [[-30, -30, -10, -10], [-5, -5, 500, 500], [9, 9, 3, 3], [0, 0, np.nan, 5], [-1e30, 0, 1e30, np.pi]]
    for side in (1, 7, 300):
        painter, black = Painter(), np.zeros((side, side, 3), np.uint8)
        np.testing.assert_array_equal(painter.draw(black, [], []), black)
        for shift in range(3):
            assert painter.draw(black, np.roll([0, 1, -1, 2**62, 5], shift), boxes).any()
    drawn = Painter().draw(black, [1], [[-20, 100, 50, 200]])
    assert tuple(drawn[150, 49]) == id_colour(1) and not drawn[:, 60:].any()


@pytest.mark.parametrize("motion", ["linear", "erratic"])
def test_scenes_show_figures_where_their_truth_says(motion):
    scene = pickle.loads(pickle.dumps(generate_scene(5, frames=80, motion=motion)))
    empty = generate_scene(5, people=0).read_frame(1)
    assert scene.truth["visibility"].min() < 0.3 and scene.truth["visibility"].max() == 1
    for frame, rows in scene.truth.groupby("frame"):
        painted = (scene.read_frame(frame) != empty).any(axis=2)
        boxed = np.zeros_like(painted)
        for box in rows.itertuples():
            corners = np.array([box.left, box.top, box.left + box.width + 1, box.top + box.height + 1])
            left, top, right, bottom = corners.clip(0).astype(int)
            boxed[top:bottom, left:right] = True
            assert painted[top:bottom, left:right].sum() >= 0.5 * box.visibility * box.width * box.height
        assert not painted[~boxed].any()


def test_the_painter_forgets():
    painter, black, sizes = Painter(), np.zeros((20, 20, 3), np.uint8), []
    for identity in range(1000, 1300):
        painter.draw(black, [identity], [[2, 2, 9, 9]])
        sizes.append(len(pickle.dumps(painter)))
    assert sizes[-1] == sizes[100]
