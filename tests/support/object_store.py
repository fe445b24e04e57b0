"""A real S3Proxy server, which honours If-None-Match."""

import secrets
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from commands import SUPPORT, wait_for
from pyarrow import fs

from tracelake.stream.log.broker import fetch_jars, free_port

S3_PROXY = Path(SUPPORT, "s3proxy.xml")


@contextmanager
def s3_server(folder, host="127.0.0.1", enter=()):
    """Gives the variables that lead to it. It has the bucket `traces`. `enter` is a command that runs it on `host`."""
    port = free_port()
    keys = {"accessKey": "tests", "secretKey": secrets.token_hex(16)}
    properties = {
        "s3proxy.endpoint": f"http://{host}:{port}",
        "s3proxy.authorization": "aws-v2-or-v4",
        "s3proxy.identity": keys["accessKey"],
        "s3proxy.credential": keys["secretKey"],
        "jclouds.provider": "transient",
        "jclouds.identity": "none",
        "jclouds.credential": "none",
    }
    (folder / "properties").write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    java = [*enter, "java", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", f"{fetch_jars(S3_PROXY)}/*"]
    (folder / "logback.xml").write_text("<configuration><root level='OFF'/></configuration>")
    command = [*java, "-Dlogback.configurationFile=logback.xml", "org.gaul.s3proxy.Main", "--properties", "properties"]
    variables = {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_ACCESS_KEY_ID": keys["accessKey"],
        "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def has_bucket():
        assert server.poll() is None, (folder / "output").read_text()
        with suppress(OSError):
            store = fs.S3FileSystem(
                endpoint_override=variables["AWS_ENDPOINT_URL"],
                region="us-east-1",
                access_key=keys["accessKey"],
                secret_key=keys["secretKey"],
                allow_bucket_creation=True,
            )
            store.create_dir("traces/first")
            return True

    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server,
    ):
        try:
            wait_for(has_bucket)
            yield variables
        finally:
            server.kill()
