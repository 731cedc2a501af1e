"""Tar shards under an engine, on changing numbers of ranks."""

import collections
import gzip
import io
import random
import subprocess
import tarfile

import pytest
from PIL import Image

from jobs import assert_one_error, launch, run, succeed

Seen = collections.namedtuple("Seen", "epoch iteration rank label draw")


def write_tar(path, members, mode="w", **options):
    with tarfile.open(path, mode, **options) as tar:
        for name, contents in members:
            info = tarfile.TarInfo(name)
            info.size = len(contents)
            tar.addfile(info, io.BytesIO(contents))


def members_for(labels):
    for label in labels:
        key = f"fold.er/{'é' * (label % 3 * 70)}{label}"
        yield from ((f"{key}.data.bin", bytes(label * 37 % 1500)), (f"{key}.CLS", f"{label}\n".encode()))


def write_shards(folder, sizes, kinds=("",)):
    """Returns the flags that name them. The labels count the samples."""
    for number, size in enumerate(sizes):
        first, kind, path = sum(sizes[:number]), kinds[number % len(kinds)], folder / f"part-{number:03}.tar"
        layout = (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)[number % 2]
        write_tar(path, members_for(range(first, first + size)), f"w:{kind.replace('zstd', '')}", format=layout)
        if kind == "zstd":
            path.write_bytes(subprocess.run(["zstd", "-c", path], capture_output=True, check=True).stdout)
    return ["--shards", folder / f"part-{{000..{len(sizes) - 1:03}}}.tar"]


def read(out, ranks, *flags):
    succeed([*launch(ranks), "data_job", "--out", out, *flags])
    lines = [(int(file.name[4:]), line.split()) for file in out.glob("rank*") for line in file.read_text().splitlines()]
    seen = [Seen(int(epoch), int(step), rank, int(label), int(draw)) for rank, (epoch, step, label, draw) in lines]
    return sorted(seen, key=lambda each: each[:3])


def draws_of(seen):
    return sorted((each.epoch, each.label, each.draw) for each in seen)


def test_each_sample_comes_once_with_a_stream_of_its_own_on_any_ranks(tmp_path):
    flags = [*write_shards(tmp_path, [9, 0, 25, 1, 14], ("", "gz", "xz", "bz2", "zstd")), "--epochs", 2]
    plain = read(tmp_path / "plain", 1, *flags)
    assert [each.label for each in plain] == 2 * list(range(49))
    assert len({each.draw for each in plain}) == 98
    shuffled = read(tmp_path / "shuffled", 1, *flags, "--shuffle")
    assert len({tuple(each.label for each in part) for part in (shuffled[:49], shuffled[49:], plain[:49])}) == 3
    assert draws_of(shuffled) == draws_of(plain)
    on_three = read(tmp_path / "three", 3, *flags, "--shuffle")
    assert draws_of(on_three) == draws_of(plain)
    assert read(tmp_path / "workers", 3, *flags, "--shuffle", "--workers", 3) == on_three


def test_fewer_shards_than_ranks_keep_all_ranks_busy(tmp_path):
    seen = read(tmp_path / "out", 4, *write_shards(tmp_path, [40]), "--shuffle")
    assert sorted(each.label for each in seen) == list(range(40))
    assert set(collections.Counter((each.iteration, each.rank) for each in seen).values()) == {2}


def test_a_resumed_run_gives_the_batches_of_an_uninterrupted_one(tmp_path):
    flags = [*write_shards(tmp_path, [20, 13, 31, 8, 17], ("", "gz")), "--epochs", 2, "--shuffle", "--workers", 2]
    whole = read(tmp_path / "whole", 2, *flags)
    first_epoch = max(each.iteration for each in whole if each.epoch == 1)
    for stop in (3, first_epoch - 1, first_epoch, first_epoch + 4):
        read(tmp_path / "resumed", 2, *flags, "--max-iters", stop)
    assert read(tmp_path / "resumed", 2, *flags) == whole


@pytest.mark.parametrize("seed", range(4))
def test_no_sample_is_lost_or_repeated_across_resumes_on_other_counts(tmp_path, seed):
    choose = random.Random(seed)
    sizes = [choose.randint(20, 40) for _ in range((1, 2, 5, 9)[seed])]
    batch_size = (3, 8, 5, 16)[seed]
    flags = [*write_shards(tmp_path, sizes, ("", "gz")), "--epochs", 2, "--batch-size", batch_size]
    flags += ["--shuffle"] if seed != 2 else []
    stop = 0
    for ranks in choose.sample([1, 2, 3, 4], 4):
        stop += choose.randint(1, sum(sizes) // batch_size // 2)
        read(tmp_path / "out", ranks, *flags, "--max-iters", stop, "--workers", choose.randint(0, 2))
    seen = read(tmp_path / "out", 3, *flags)
    assert [each[:2] for each in draws_of(seen)] == [(epoch, label) for epoch in (1, 2) for label in range(sum(sizes))]


def test_a_resume_seeks_in_plain_shards_and_leaves_finished_ones_alone(tmp_path):
    flags = write_shards(tmp_path, [10, 10, 60, 10], ("gz", "gz", ""))
    read(tmp_path / "out", 1, *flags, "--max-iters", 7)
    (tmp_path / "part-000.tar").write_text("gone")
    (tmp_path / "part-001.tar").unlink()
    with (tmp_path / "part-002.tar").open("r+b") as shard:
        shard.seek(10240)
        shard.write(b"?" * 20480)
    assert [each.label for each in read(tmp_path / "out", 1, *flags)] == list(range(90))


def test_a_resume_in_other_data_is_refused(tmp_path):
    flags = write_shards(tmp_path, [30, 30], ("gz",))
    read(tmp_path / "out", 1, *flags, "--max-iters", 2)
    command = ["data_job", "--out", tmp_path / "out", *flags]
    assert_one_error(run([*command, "--shuffle"]), "the data is now 2 shards")
    write_tar(tmp_path / "part-000.tar", members_for(range(1, 31)), "w:gz")
    assert_one_error(run(command), "part-000.tar", "has changed")


def test_damaged_pictures_are_skipped_and_counted(tmp_path):
    picture = io.BytesIO()
    Image.new("RGB", (4, 4)).save(picture, "PNG")
    members = [("./._0.png", b""), ("README", b""), ("__meta__/a.json", b"")]
    for label in range(12):
        members += [(f"{label}.png", picture.getvalue()[: 30 if label < 5 else None]), (f"{label}.cls", b"%d" % label)]
    write_tar(tmp_path / "one.tar", members)
    flags = ["--shards", tmp_path / "one.tar", "--images", "--batch-size", 4]
    assert sorted(each.label for each in read(tmp_path / "out", 2, *flags)) == list(range(5, 12))
    assert "Skipped 5" in succeed([*launch(2), "data_job", "--out", tmp_path / "again", *flags]).output


def test_bad_shards_are_named(tmp_path):
    def assert_refused(*fragments, pattern="bad.tar"):
        job = run([*launch(2), "data_job", "--out", tmp_path / "out", "--shards", tmp_path / pattern, "--workers", 1])
        assert job.status != 0
        assert all(fragment in job.errors[0] for fragment in (pattern, *fragments)), job.output

    path = tmp_path / "bad.tar"
    assert_refused("No such file")
    assert_refused("rising range", pattern="{3..1}.tar")
    for members, fragment in (
        ([("a.cls", b"1"), ("a.cls", b"2")], "two files of the kind 'cls'"),
        ([("a.txt", b"")], "no 'cls', only [txt]"),
        ([("a.cls", b"cat")], "not a whole number"),
        ([("a.cls", bytes(2 << 20))], "past the limit of 1048576"),
    ):
        write_tar(path, members)
        assert_refused(fragment)
    write_tar(path, [(f"{label}.cls", b"1") for label in range(9)], format=tarfile.USTAR_FORMAT)
    whole = path.read_bytes()
    for contents, fragment in ((whole[:4096], "cut short"), (whole[:4700], "damaged"), (b"text" * 300, "not a tar")):
        path.write_bytes(contents)
        assert_refused(fragment)


def tar_of(folder, labels, **options):
    write_tar(folder / "scratch", [(f"{label}.cls", b"%d" % label) for label in labels], **options)
    return (folder / "scratch").read_bytes()


def packed(kind, contents):
    return subprocess.run([kind, "-c"], input=contents, capture_output=True, check=True).stdout


def test_tars_that_were_joined_give_all_their_samples_across_a_resume(tmp_path):
    # The second has no padding after its mark of the end, and the last repeats a key.
    parts = [tar_of(tmp_path, range(5)), tar_of(tmp_path, range(5, 8))[:4096], tar_of(tmp_path, range(8, 300))]
    parts.append(tar_of(tmp_path, range(299, 310)))
    shards = [b"".join(parts), b"".join(map(gzip.compress, parts)) + bytes(99), packed("zstd", b"".join(parts))]
    for number, contents in enumerate(shards):
        (tmp_path / f"{number}.tar").write_bytes(contents)
    flags = ["--shards", tmp_path / "{0..2}.tar", "--batch-size", 50]
    for stop in (2, 7):
        read(tmp_path / "out", 1, *flags, "--max-iters", stop)
    assert [each.label for each in read(tmp_path / "out", 1, *flags)] == [*range(300), *range(299, 310)] * 3


def test_a_shard_that_has_lost_data_is_refused(tmp_path):
    def flipped(contents, place):
        return contents[:place] + bytes([contents[place] ^ 1]) + contents[place:][1:]

    whole, path = tar_of(tmp_path, range(400)), tmp_path / "bad.tar"
    zipped = gzip.compress(whole)
    for contents, fragment in (
        (flipped(zipped, -6), "incorrect data check"),
        (zipped[:-4], "cut short"),
        (zipped + whole, "gzip data is damaged"),
        (flipped(packed("zstd", whole), -2), "cannot be unpacked"),
        (whole[:20480].ljust(len(whole), b"\0"), "from byte 20480 on it has zeros"),
        (gzip.compress(whole[:20480].ljust(len(whole), b"\0")), "from byte 20480 on it has zeros"),
        (whole[:8192] + bytes(4096) + whole[12288:], "from byte 8192 on it has zeros"),
        (bytes(len(whole)), "from byte 0 on it has zeros"),
        (whole + b"text" * 300, "not a tar"),
    ):
        path.write_bytes(contents)
        assert_one_error(run(["data_job", "--out", tmp_path / "out", "--shards", path]), "bad.tar", fragment)


def test_other_folders_are_passed_over_and_an_unsorted_tar_is_named(tmp_path):
    def job_on(*names):
        write_tar(tmp_path / "one.tar", [(name, b"7") for name in names])
        return run(["data_job", "--out", tmp_path / "refused", "--shards", tmp_path / "one.tar"])

    assert_one_error(job_on("a.txt", "b.cls"), "no 'cls'", "--sort=name")
    assert_one_error(job_on("a.cls", "b.cls", "a.txt"), "unsorted", "'a' are not neighbours")
    assert_one_error(job_on(".cache/a.cls"), "only in folders that are passed over", ".cache/a.cls")
    litter = ["./__meta__/a.json", "./__notes__/a.json", "./x/.ipynb_checkpoints/a.txt", "x/__MACOSX/a.txt"]
    members = [("./x/__background__/0.cls", b"0"), *((name, b"") for name in litter), ("../1.cls", b"1")]
    write_tar(tmp_path / "one.tar", members)
    assert [each.label for each in read(tmp_path / "out", 1, "--shards", tmp_path / "one.tar")] == [0, 1]
