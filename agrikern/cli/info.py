from agrikern.runtime.machine import describe_machine


def info() -> None:
    """Show the versions, the hardware and which kernels can run here."""
    for name, value in describe_machine().items():
        print(f"{name:14}{value}")
