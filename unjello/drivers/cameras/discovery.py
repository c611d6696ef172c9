"""Lists the connected cameras, and says what keeps others from working."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace

from unjello.drivers.cameras.camera import DiscoveredCamera
from unjello.drivers.cameras.driver_process import DriverProcess
from unjello.drivers.cameras.messages import StatusMessage
from unjello.drivers.cameras.registry import DISCOVERABLE_DRIVERS
from unjello.drivers.cameras.usb import list_usb_cameras

_ANSWER_TIMEOUT_S = 60.0  # counted from when the driver process has loaded


@dataclass(frozen=True)
class DiscoveryResult:
    """What the drivers have answered so far, in the order of `DISCOVERABLE_DRIVERS`."""

    cameras: tuple[DiscoveredCamera, ...] = ()
    problems: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()  # how to set up the drivers that could not search
    pending_drivers: tuple[str, ...] = ()

    @property
    def fraction_done(self) -> float:
        return 1 - len(self.pending_drivers) / len(DISCOVERABLE_DRIVERS)


def iterate_discovery(network: bool = False) -> Iterator[DiscoveryResult]:
    """Yield a result at once, and again as each driver answers. The network is searched only if `network` is set."""
    # Checked before any driver has the devices open.
    usb_problems = tuple(f"{device.name}: {problem}" for device in list_usb_cameras() if (problem := device.diagnose()))
    answers = dict[str, StatusMessage]()
    yield _combine_answers(answers, usb_problems)
    processes = {
        driver: DriverProcess({"discover": driver, "network": network}, _ANSWER_TIMEOUT_S)
        for driver in DISCOVERABLE_DRIVERS
    }
    with ThreadPoolExecutor(len(processes)) as pool:
        try:
            drivers = {pool.submit(_read_answer, process): driver for driver, process in processes.items()}
            for future in as_completed(drivers):
                answers[drivers[future]] = future.result()
                yield _combine_answers(answers, usb_problems)
        finally:
            for process in processes.values():
                process.stop(0)


def _read_answer(process: DriverProcess) -> StatusMessage:
    for message in process.read_messages():
        if isinstance(message, StatusMessage):
            return message
    if process.has_timed_out:
        return StatusMessage("failed", f"Its library did not answer within {_ANSWER_TIMEOUT_S:.0f} s.")
    return StatusMessage("failed", "Its library crashed.")


def _combine_answers(answers: dict[str, StatusMessage], usb_problems: tuple[str, ...]) -> DiscoveryResult:
    result = DiscoveryResult(problems=usb_problems)
    for driver in DISCOVERABLE_DRIVERS:
        match answers.get(driver):
            case StatusMessage("found", cameras):
                hints = (f"{driver}: {camera.problem}" for camera in cameras if not camera.spec)
                listed = (camera for camera in cameras if camera.spec)
                result = replace(result, cameras=(*result.cameras, *listed), hints=(*result.hints, *hints))
            case StatusMessage("missing", hint):
                result = replace(result, hints=(*result.hints, f"{driver}: {hint}"))
            case StatusMessage(_, problem):
                result = replace(result, problems=(*result.problems, f"{driver}: {problem}"))
            case None:
                result = replace(result, pending_drivers=(*result.pending_drivers, driver))
    return result
