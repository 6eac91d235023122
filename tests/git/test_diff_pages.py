"""Pages of real diffs."""

import os
import shutil
import threading

import trio

from compass_runner.git.diff_pages import read_page
from compass_runner.protocol.diffs import ReadDiff

from ..cli.repos import git, make_repository


async def diff_of(repo, first=0):
    if git(repo, "status", "--porcelain"):
        git(repo, "add", "-A")
        git(repo, "commit", "-m", "Change")
    commit = git(repo, "rev-parse", "HEAD").strip()
    return await read_page(ReadDiff(repository=str(repo), commits=(commit,), first=first))


async def test_odd_files_keep_their_names_and_their_lines(tmp_path):
    repo = make_repository(tmp_path / "repo")
    names = ["a b/c b/d", 'quote"\tand\ntab', "é", os.fsdecode(b"latin\xe9")]
    (repo / "a b/c b").mkdir(parents=True)
    for name in names:
        (repo / name).write_bytes(b"++ b/x\r\ndiff --git a/y b/y\n@@ -9 +9 @@")
    (repo / "shared.txt").rename(repo / 'now "here"')
    (repo / "binary").write_bytes(b"\0")
    (repo / "long").write_bytes(b"x" * 200_000 + b"\nend\n")
    page = await diff_of(repo)

    files = {}
    for line in page.lines:
        if line.kind == "file":
            lines = files[line.text] = []
        elif line.kind != "hunk" and "mode" not in line.text:
            lines.append((line.text, line.new, line.cut) if line.kind == "added" else line.text)
    assert list(files) == [each.path for each in page.files]
    added = [("++ b/x\r", 1, 0), ("diff --git a/y b/y", 2, 0), ("@@ -9 +9 @@", 3, 0)]
    for name in (*names[:3], "latin\\xe9"):
        assert files[name] == [*added, "No newline at end of file"]
    assert "rename from shared.txt" in files['now "here"']
    assert files["binary"] == ["Binary files /dev/null and b/binary differ"]
    assert files["long"] == [("x" * 2000, 1, 198_000), ("end", 2, 0)]


async def test_the_pages_have_every_line_once_with_its_numbers(tmp_path):
    repo = make_repository(tmp_path / "repo")
    (repo / "numbers").write_text("".join(f"{n}\n" for n in range(1, 1201)))
    await diff_of(repo)
    (repo / "numbers").write_text("".join(f"{n}\n" for n in range(2, 1201, 2)))
    (repo / "shared.txt").write_text("-- second\n")
    pages = [await diff_of(repo)]
    while pages[-1].next:
        pages.append(await diff_of(repo, pages[-1].next))
    assert [page.lines[0].text for page in pages] == ["numbers"] * 3
    lines = [(x.old, x.new) for page in pages for x in page.lines if x.text.isdigit()]
    assert lines == [(n, None if n % 2 else n // 2) for n in range(1, 1201)]
    counts = [(each.insertions, each.deletions) for each in pages[0].files]
    assert counts == [(0, 600), (1, 1)]
    assert (await diff_of(repo, pages[0].files[1].first)).lines[0].text == "shared.txt"


async def test_a_slow_clean_up_does_not_hold_up_the_page(tmp_path, monkeypatch, mock_clock):
    repo, rmtree = make_repository(tmp_path / "repo"), shutil.rmtree
    release, released = threading.Event(), []

    def stick(folder):
        rmtree(folder)
        trio.from_thread.run_sync(mock_clock.jump, 60)
        released.append(release.wait(5))

    (repo / "new").touch()
    monkeypatch.setattr(shutil, "rmtree", stick)
    assert (await diff_of(repo)).files
    assert not released
    release.set()
