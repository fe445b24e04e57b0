"""The ways in which a Linux host starts a program unattended. Each is only text in an image, and is never run."""

from dataclasses import dataclass

from tracelake.core.types import Split


@dataclass(frozen=True)
class Storyline:
    split: Split
    title: str
    path: str
    """With {name}."""
    text: str
    """With {name} and {command}."""


STORYLINES = {
    "cron-job": Storyline("train", "cron job", "/etc/cron.d/{name}", "*/15 * * * * root {command}"),
    "systemd-service": Storyline(
        "train",
        "systemd service",
        "/etc/systemd/system/{name}.service",
        "[Service]\nExecStart={command}\nRestart=always\n[Install]\nWantedBy=multi-user.target",
    ),
    "login-script": Storyline("train", "login script", "/etc/profile.d/{name}.sh", "{command} >/dev/null 2>&1 &"),
    "ssh-hook": Storyline("train", "SSH login hook", "/home/{name}/.ssh/rc", "nohup {command} >/dev/null 2>&1 &"),
    "udev-rule": Storyline(
        "validation",
        "udev rule",
        "/etc/udev/rules.d/90-{name}.rules",
        'ACTION=="add", SUBSYSTEM=="net", RUN+="{command}"',
    ),
    "logrotate-hook": Storyline(
        "validation",
        "logrotate hook",
        "/etc/logrotate.d/{name}",
        "/var/log/{name}.log {{\n  daily\n  postrotate\n    {command}\n  endscript\n}}",
    ),
    "apt-hook": Storyline("test", "APT hook", "/etc/apt/apt.conf.d/80-{name}", 'DPkg::Post-Invoke {{"{command}";}};'),
    "autostart-entry": Storyline(
        "test",
        "desktop autostart entry",
        "/etc/xdg/autostart/{name}.desktop",
        "[Desktop Entry]\nType=Application\nName={name}\nExec={command}",
    ),
}
