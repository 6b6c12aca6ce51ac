"""Checks that memory which was remapped, as by vLLM's sleep and wake, must be registered again."""

import ferrywire

from .driver import MAPPING_BYTES, DeviceArray, Driver
from .report import Row

NBYTES = 2 * MAPPING_BYTES


def main() -> None:
    driver = Driver()
    source, target = driver.allocate_virtual(NBYTES), driver.allocate(NBYTES)
    with ferrywire.Engine() as near, ferrywire.Engine() as far:
        far.register(DeviceArray(target, NBYTES), name="target")
        peer = near.connect(far.address)

        def write(local: ferrywire.Region, byte: int) -> None:
            driver.fill(source, byte, NBYTES)
            peer.write(local, 0, peer.region("target"), 0, NBYTES).wait()
            if (driver.download(target, NBYTES) != byte).any():
                raise SystemExit("wrong bytes arrived")

        with near.register(DeviceArray(source, NBYTES)) as local:
            write(local, 1)
            driver.remap(source)
            driver.remap(source + MAPPING_BYTES)
            try:
                write(local, 2)
            except ValueError:
                pass
            else:
                raise SystemExit("the remapping was not noticed")
        with near.register(DeviceArray(source, NBYTES)) as local:
            write(local, 3)
    Row("remap", "passed", "refused, then right once registered again").emit()


if __name__ == "__main__":
    main()
