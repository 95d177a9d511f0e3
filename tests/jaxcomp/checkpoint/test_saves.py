"""Where a save may go, and what it may delete."""

import os
import shutil
import socket
from pathlib import Path
from unittest import mock

import fsspec.implementations.local
import jax
import numpy as np
import pytest
from etils.epath import backend
from orbax.checkpoint._src.path import gcs_utils

import jaxcomp
from jaxcomp.checkpoint import arrays, locations


def apply(params, x):
    return x * params["small"]


def model(value):
    return apply, {"small": np.full(3, value, np.float32), "large": np.full(2**14, value, "i4")}


def value_in(folder):
    (value,) = np.unique(np.concatenate(list(jaxcomp.load(folder, apply)[1].values())))
    return value


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    ["run[1]", "*?/**", "50%20 #a|b*/12:00:/\udcff", "logs:/é\n", "a\\b{c}", "x" * 255, "a.__lock"],
)
def test_any_legal_path(tmp_path, caplog, name):
    folder = tmp_path / name
    for value in (1, 2):
        jaxcomp.save(folder, *model(value))
    assert value_in(folder) == 2
    assert os.listdir(folder) == ["jaxcomp-1"]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_local_folder_with_the_name_of_a_scheme_stays_local():
    assert Path(locations.locate("/s3/run", "save", ["gs"])).resolve() == Path("/s3/run")


def test_only_our_own_unchanged_save_is_deleted(tmp_path):
    jaxcomp.save(tmp_path, *model(1))
    shutil.copytree(tmp_path / "jaxcomp-0", tmp_path / "jaxcomp-20261229")
    shutil.copytree(Path(__file__).parent / "format_1" / "jaxcomp-0", tmp_path / "jaxcomp-7")
    jaxcomp.save(tmp_path / "jaxcomp-2", *model(9))
    for name in ("jaxcomp-1", "jaxcomp-3.unfinished", "jaxcomp-0/notes.txt~"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match="jaxcomp-0 has changed"):
        jaxcomp.save(tmp_path, *model(2))
    assert before.items() < contents(tmp_path).items()
    assert value_in(tmp_path) == 2

    (tmp_path / "jaxcomp-0/notes.txt~").rename(tmp_path / "jaxcomp-0/.DS_Store")
    jaxcomp.save(tmp_path, *model(3))
    assert value_in(tmp_path) == 3
    names = [f"jaxcomp-{each}" for each in (1, 2, 20261229, "3.unfinished", 5, 7)]
    assert sorted(os.listdir(tmp_path)) == names


def test_links_are_followed_as_the_system_does_and_never_deleted(tmp_path):
    (home := tmp_path / "a").joinpath("b").mkdir(parents=True)
    (tmp_path / "link").symlink_to(home / "b")
    jaxcomp.save(f"{tmp_path}/link/..", *model(1))
    (home / "jaxcomp-0/data").symlink_to(home / "b")
    with pytest.warns(UserWarning, match="has changed"):
        jaxcomp.save(home, *model(2))
    (home / "jaxcomp-1/gone").symlink_to("nowhere")
    with pytest.warns(UserWarning, match="has changed"):
        jaxcomp.save(home, *model(3))
    assert (home / "jaxcomp-0/data").is_symlink() and (home / "jaxcomp-1/gone").is_symlink()

    (home / "file").touch(0o600)
    (home / "latest").symlink_to("file")
    jaxcomp.export(home / "latest", *model(1), np.ones((1, 3), np.float32))
    assert (home / "file").stat().st_size and (home / "file").stat().st_mode & 0o777 == 0o600


def test_a_save_that_does_not_read_back_replaces_nothing(tmp_path):
    jaxcomp.save(tmp_path, *model(1))
    before, save = contents(tmp_path), arrays.ocp.save

    def faulty(path, values, **options):
        save(path, values | {"0": values["0"] + 1}, **options)

    with mock.patch.object(arrays.ocp, "save", faulty), pytest.raises(OSError, match="Nothing was"):
        jaxcomp.save(tmp_path, *model(2))
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("shape", "chunks"), [((300_007,), 1), ((1_009, 256), 1), ((2**18,), 16)])
def test_a_prime_length_is_not_cut_into_single_numbers(tmp_path, monkeypatch, shape, chunks):
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 1 << 16)
    values = np.random.default_rng(0).random(shape, np.float32)
    jaxcomp.save(tmp_path, apply, [values])
    assert len([*tmp_path.glob("jaxcomp-0/state/0/[0-9]*")]) == chunks
    np.testing.assert_array_equal(jaxcomp.load(tmp_path, apply)[1][0], values)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Sends every bucket client to a folder, and lets none open a connection."""
    root = tmp_path / "buckets"

    def local(url):
        return f"{root}/{os.fspath(url).removeprefix(f'{root}/').split('://')[-1]}"

    class Mock(fsspec.implementations.local.LocalFileSystem):
        _strip_protocol = staticmethod(local)

    def store(url, **_):
        return {"driver": "file", "path": local(url)}

    files = Mock(auto_mkdir=True, skip_instance_cache=True)
    monkeypatch.setattr(socket.socket, "connect", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(socket, "getaddrinfo", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda _: files)
    monkeypatch.setattr("etils.epath.gpath._is_tf_installed", lambda: False)
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", store)
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo())
    monkeypatch.setattr(gcs_utils, "_get_storage_client", mock.Mock(side_effect=AssertionError))
    monkeypatch.chdir(tmp_path)
    return root / "bucket"


def test_buckets(tmp_path, bucket):
    for value in (1, 2):
        jaxcomp.save("gs://bucket/run", *model(value))
    assert value_in("gs://bucket/run") == value_in(bucket / "run") == 2
    assert os.listdir(bucket / "run") == ["jaxcomp-1"]
    x = np.ones((2, 3), np.float32)
    for scheme, value, embed in (("gs", 3, False), ("s3", 4, True)):
        jaxcomp.export(f"{scheme}://bucket/a/model", *model(value), x, embed_weights=embed)
    assert os.listdir(bucket / "a") == ["model"]
    assert (jax.export.deserialize(bytearray((bucket / "a/model").read_bytes())).call(x) == 4).all()
    assert os.listdir(tmp_path) == ["buckets"]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/run", "cannot reach"),
        ("hdfs://bucket/run", "cannot reach"),
        (Path("gs://bucket/run"), "pathlib"),
        ("gs://bucket/run[1]", "as a pattern"),
    ],
)
def test_what_cannot_be_reached_is_refused(tmp_path, bucket, url, message):
    with pytest.raises(ValueError, match=message):
        jaxcomp.save(url, *model(1))
    with pytest.raises(ValueError, match=message):
        jaxcomp.load(url, apply)
    assert not os.listdir(tmp_path)
