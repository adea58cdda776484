"""A fleet is read from a table as people save it, or refused with the cause."""

from pathlib import Path

import pytest

from fedweave.errors import UsageError
from fedweave.federation.clock.fleet_file import read_fleet_file

TWO = [(1.5, 8, 40, 1), (0.25, 0.4, 1200, 0.9)]


def read(text, clients=2, names=(), encoding="utf-8"):
    Path("fleet.csv").write_bytes(text.encode(encoding))
    return read_fleet_file(Path("fleet.csv"), clients, names)


@pytest.mark.parametrize(
    "text",
    [
        "client,speed,uplink,downlink,availability\n1,0.25,0.4,1200,0.9\n0,1.5,8,40,1\n7,1,1,1,1",
        "Phones\r\n\r\nSpeed;Upload;Download;Available\r\n1,500;8;40;100%\r\n0,25;0,4;1200;90 %",
        "model\tspeed\tUplink (MB/s)\tdownlink_kbps\tavailability [%]\n"
        "Pixel 4\t1.5x\t1\t40000\t100\nA10\t.25\t0.05\t1.2e6\t90\n",
        ",speed,up,down,availability\n0,1.5,1 MBps,40 Mbps,1\n1,0.25,400 kbit/s,1.2 Gb/s,0.9",
        "speed uplink downlink availability\n1.5 8 40 1\n0.25 0.4 1200 0.9",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_spelling_gives_the_same_fleet(text, encoding):
    assert read(text, encoding=encoding) == TWO


def test_rows_without_clients_are_dealt_in_turn_and_other_columns_are_the_median_phones():
    assert read("speed\n2\n3", clients=3) == [(speed, 26.4, 34.4, 1) for speed in (2, 3, 2)]


def test_sites_are_found_by_name_before_number():
    for names, text in ((["leeds", "york"], "York,2\nLeeds,3"), (["1", "2"], "2,2\n1,3")):
        assert [each.speed for each in read(f"site,speed\n{text}", names=names)] == [3, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no header"),
        ("1,20,50\n2,20,50", "has no header"),
        ("speed\n", "no row below"),
        ("client,note\n0,a\n1,b", "no column speed"),
        ("client,speed\n1,1\n2,1", "no row for client 0"),
        ("client,speed\n0,1\n1,1\n0.0,2", "on lines 2 and 4"),
        ("speed,uplnk\n1,2", "'uplnk', that would have no effect"),
        ("up,uplink\n1,2", "both up and uplink"),
        ("speed,uplink\n1,5,20", "Line 2 .* has 3 cells"),
        ("speed,uplink\n1,2\n0,2", "Line 3 .* speed '0'"),
        ("speed,uplink\n1,", "uplink ''"),
        ("uplink\nnan", "uplink 'nan'"),
        ("uplink\n3 knots", "uplink '3 knots'"),
        ("availability\n90", "a share from 0 to 1"),
        ('uplink\n"1,200"', r"Write 1200 or 1\.200"),
        ("speed;uplink\n0,5;1.200", "Write 1200 or 1,200"),
    ],
)
def test_a_doubtful_table_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        read(text)
