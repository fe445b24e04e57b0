"""The structures that a project can have. Each belongs to one split.

A layout also writes tests/client.py, whose `call` reaches a feature through the project's public interface. The
hidden tests use a copy of it, so a fix is free to rearrange everything behind that interface.
"""

from collections.abc import Callable, Sequence

from tracelake.core.types import Split
from tracelake.environments.repo_remediation.source import Feature, indented, module

CLIENT = "tests/client.py"
Layout = Callable[[str, Sequence[Feature]], dict[str, str]]


def functions(package: str, features: Sequence[Feature]) -> dict[str, str]:
    homes = {each.action: ("core", "helpers")[index % 2] for index, each in enumerate(features)}
    files = {
        f"{package}/{home}.py": module(*(each.plain_function() for each in features if homes[each.action] == home))
        for home in ("core", "helpers")
    }
    table = "".join(f'    "{action}": {home}.{action},\n' for action, home in homes.items())
    handle = "def handle(root, user, action, value):\n    return ACTIONS[action](root, user, value)"
    return files | {
        f"{package}/api.py": module(f"ACTIONS = {{\n{table}}}", handle, imports=f"from {package} import core, helpers"),
        CLIENT: _client(f"from {package}.api import handle", "return handle(root, user, action, value)"),
    }


def one_class(package: str, features: Sequence[Feature]) -> dict[str, str]:
    methods = [
        each.function(f"def {each.action}(self, {each.argument})", "self.root", "self.user") for each in features
    ]
    session = "class Session:\n    def __init__(self, root, user):\n        self.root, self.user = root, user"
    service = "class Service(Session):\n" + indented("\n\n".join(methods))
    return {
        f"{package}/session.py": module(session),
        f"{package}/service.py": module(service, imports=f"from {package}.session import Session"),
        CLIENT: _client(f"from {package}.service import Service", "return getattr(Service(root, user), action)(value)"),
    }


def routes(package: str, features: Sequence[Feature]) -> dict[str, str]:
    framework = """
        ROUTES = {}
        Request = namedtuple("Request", "path root user query")


        def route(path):
            return lambda handler: ROUTES.setdefault(path, handler)


        def dispatch(request):
            return ROUTES[request.path](request)"""
    files = {
        f"{package}/web/routes/{each.action}.py": module(
            each.function(
                f'@route("/{each.action}")\ndef handle(request)', "request.root", "request.user", 'request.query["q"]'
            ),
            imports=f"from {package}.web.framework import route",
        )
        for each in features
    }
    names = ", ".join(each.action for each in features)
    return files | {
        f"{package}/web/framework.py": module(framework, imports="from collections import namedtuple"),
        f"{package}/app.py": f"from {package}.web.framework import Request, dispatch\n"
        f"from {package}.web.routes import {names}\n",
        CLIENT: _client(
            f"from {package}.app import Request, dispatch",
            'return dispatch(Request("/" + action, root, user, {"q": value}))',
        ),
    }


def command_line(package: str, features: Sequence[Feature]) -> dict[str, str]:
    main = f"""
        def main(argv):
            parser = argparse.ArgumentParser(prog="{package}")
            for option in ("--root", "--user", "--value"):
                parser.add_argument(option, required=True)
            parser.add_argument("command", choices={[each.action for each in features]})
            options = parser.parse_args(argv)
            return importlib.import_module("{package}.commands." + options.command).run(options)"""
    files = {
        f"{package}/commands/{each.action}.py": module(
            each.function("def run(options)", "options.root", "options.user", "options.value")
        )
        for each in features
    }
    arguments = '[action, "--root=" + root, "--user=" + user, "--value=" + value]'
    return files | {
        f"{package}/cli.py": module(main),
        CLIENT: _client(f"from {package}.cli import main", f"return main({arguments})"),
    }


def plugins(package: str, features: Sequence[Feature]) -> dict[str, str]:
    host = """
        def load():
            for found in pkgutil.iter_modules(plugins.__path__):
                yield importlib.import_module(f"{plugins.__name__}.{found.name}").Plugin()


        def execute(name, context, value):
            return {plugin.name: plugin for plugin in load()}[name](context, value)"""
    files = {
        f"{package}/plugins/p{10 * number}_{each.argument}.py": module(
            f'class Plugin:\n    name = "{each.action}"\n\n'
            + indented(each.function(f"def __call__(self, job, {each.argument})", 'job["root"]', 'job["user"]'))
        )
        for number, each in enumerate(features, 1)
    }
    return files | {
        f"{package}/host.py": module(host, imports=f"from {package} import plugins"),
        CLIENT: _client(
            f"from {package}.host import execute", 'return execute(action, {"root": root, "user": user}, value)'
        ),
    }


def message_bus(package: str, features: Sequence[Feature]) -> dict[str, str]:
    messages = [
        f"@dataclass\nclass {each.class_name}:\n    store: str\n    sender: str\n    {each.argument}: str"
        for each in features
    ]
    handlers = [
        each.function(
            f"@handle.register\nasync def _(message: messages.{each.class_name})",
            "message.store",
            "message.sender",
            f"message.{each.argument}",
        )
        for each in features
    ]
    fallback = "@singledispatch\nasync def handle(message):\n    raise TypeError(message)"
    return {
        f"src/{package}/domain/messages.py": module(*messages, imports="from dataclasses import dataclass"),
        f"src/{package}/application/handlers.py": module(
            fallback,
            *handlers,
            imports=f"from functools import singledispatch\n\nfrom {package}.domain import messages",
        ),
        f"src/{package}/bus.py": module(
            "def send(message):\n    return asyncio.run(handle(message))",
            imports=f"import asyncio\n\nfrom {package}.application.handlers import handle",
        ),
        CLIENT: _client(
            f"from {package}.bus import send\nfrom {package}.domain import messages",
            'return send(getattr(messages, action.title().replace("_", ""))(root, user, value))',
        ),
    }


def wsgi(package: str, features: Sequence[Feature]) -> dict[str, str]:
    application = """
        def application(environ, start_response):
            view = getattr(views, environ["PATH_INFO"].strip("/") + "_view")(environ)
            body = json.dumps(view(environ["wsgi.input"].read().decode()))
            start_response("200 OK", [("Content-Type", "application/json")])
            return [body.encode()]"""
    views = [
        f"def {each.action}_view(environ):\n"
        + indented(each.function(f"def view({each.argument})", 'environ["app.data"]', 'environ["REMOTE_USER"]'))
        + "\n\n    return view"
        for each in features
    ]
    request = """environ = {"PATH_INFO": "/" + action, "REMOTE_USER": user, "app.data": root}
environ["wsgi.input"] = io.BytesIO(value.encode())
return json.loads(b"".join(application(environ, lambda *_: None)))"""
    return {
        f"{package}/wsgi.py": module(application, imports=f"from {package} import views"),
        f"{package}/views.py": module(*views),
        CLIENT: _client(f"from {package}.wsgi import application", request),
    }


def _client(imports: str, body: str) -> str:
    return module("def call(root, user, action, value):\n" + indented(body), imports=imports)


LAYOUTS: dict[Split, tuple[Layout, ...]] = {
    "train": (functions, one_class, routes, command_line),
    "validation": (plugins,),
    "test": (message_bus, wsgi),
}
