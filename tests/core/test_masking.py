import json
import random
import re
import string
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracelake.core import secret_rules
from tracelake.core.masking import Masker, Placeholders, restored

# Put together here, so that no scanner takes this file for a leak.
SECRETS = [
    ("key id {}.", "AKIA" + "A1" * 8),
    ("remote {}", "ghp_" + "x7" * 18),
    ("api {}", "sk-" + "proj-" + "q" * 30),
    ("Authorization: Bearer {}", "t0" * 12),
    ("postgres://app:{}@db/main", "hunter2!"),
    ("export DB_PASSWORD='{}'", "s3cr3tvalue"),
    ("aws_secret_access_key = {}", "w/" * 20),
    ("jwt {} end", ".".join(["eyJ" + "a" * 12, "eyJ" + "b" * 12, "c" * 20])),
    ("a\n{}\nb", "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIE\nabcd\n-----END RSA " + "PRIVATE KEY-----"),
]


@pytest.mark.parametrize(("around", "secret"), SECRETS)
def test_only_the_secret_is_masked(around, secret):
    assert Masker().mask(around.format(secret)) == around.format("[masked]")


@pytest.mark.parametrize(
    "text", ['password = request.form["password"]', "task-management-service-configuration", "http://host:8080/a@b"]
)
def test_ordinary_text_is_left_alone(text):
    assert Masker().mask(text) == text


def test_a_users_pattern_may_name_the_part_to_mask():
    masker = Masker([re.compile(r"pin (?P<secret>\d+)"), re.compile(r"(ACME-\w+)?")])
    assert masker.mask("pin 1234 and ACME-x9") == "pin [masked] and [masked]"


def test_bytes_that_are_not_text_come_through():
    assert Masker().mask_bytes(b"\xff\0AKIA" + b"B" * 16) == b"\xff\0[masked]"


@pytest.mark.parametrize(
    ("around", "secret"),
    [
        ("DB_PASSWORD={}\n", "Xk3$9vLq2mZp"),
        ('DB_PASSWORD="{}"', "correct horse battery"),
        ("DB_PASSWORD: {}", "Xk3abcdef"),
        ("DB_PASSWORD={}", "Xk39(vLq2mZp"),
        ("password: {}\n", "swordfish"),
        ("DB_PASSWORD = '{}'", "Xk3abcdef"),
        ("db_password={}", "Xk3abcdef"),
        ('{{"password": "{}", "user": "ada"}}', "it's secret"),
        ("postgres://u:{}@host/db", "p@ssw0rdxyz"),
        (r'"DB_PASSWORD={}\nDEBUG=1"', "hunter22"),
        (r'"DB_PASSWORD=\"{}\"\nDEBUG=1"', "hunter22"),
        (r'"key:\n{}"', "sk-proj-" + "a1" * 12),
    ],
)
def test_settings_are_masked_as_people_write_them(around, secret):
    assert Masker().mask(around.format(secret)) == around.format("[masked]")


@pytest.mark.parametrize(
    "code",
    [
        'SECRET_KEY=os.environ["K"]',
        "login(name, password=password2)",
        "API_KEY: SecretText",
        'PRIMARY_KEY = "user_id"\nPWD=/workspace\n/etc/passwd:root:x:0:0:root\nprivate_key: ./certs/server1.key',
        'uwsgi_pass unix:/run/app1.sock; {"next-auth": "^4.24.5-rc1"}\nself.password = password1',
        'TOKEN = "GITHUB_TOKEN"',
        '{"password": "Password is missing", "eos_token": "<|im_end|>", "token": "identifier"}',
        'JOIN_TOKEN = "LEFT JOIN"',
        "PermitEmptyPasswords no\nmax_tokens: 200000",
        "the token expired, and the password authentication failed",
        "TOKEN=get_token()",
        'f"postgres://{user}:{password}@db"',
        "connect(password=password, api_key=settings.api_key)",
        'password: Optional[str] = input("Password: ") or "default"',
        'PASSWORD="${PASSWORD:-}"',
        'start = text.index("-----BEGIN EC PRIVATE KEY-----")\nreturn text[start:]\n',
    ],
)
def test_code_that_only_handles_secrets_is_left_alone(code):
    assert Masker().mask(code) == code


CLUES = """-----BEGIN PRIVATE KEY-----|AKIA|ASIA|ghp_|github_pat_|glpat-|xoxb-|AIza|hf_|sk-|rk_live_|eyJ|.eyJ|.|\
Bearer |authorization: Basic |://|@|SecretAccessKey|aws_secret_access_key|TOKEN|password|api_key|--|value|-us1|12345678"""
PIECES = [*CLUES.split("|"), *":= \"'\\\n\ud800", "\\n", *["A1B2C3D4" * 5] * 8]


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
def test_the_quick_look_for_clues_hides_no_secret_from_the_patterns(text):
    quick = Masker().mask(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(secret_rules, "_first_clues", lambda: (lambda _: True,) * 2)
        patch.setattr(secret_rules, "_clue", lambda _: lambda _: True)
        assert quick == Masker().mask(text)


FORMS = r"""
token: @ ¦ {"idToken": "@"} ¦ {"secretKey": "@"} ¦ session_token = @ ¦ Authorization: Token @ ¦ X-Api-Key: @
Cookie: sid=@
/feed?page=2&token=@&x=1 ¦ /blob?sig=@ ¦ amqp://u:x/@\100mq ¦ https://@\100git.test ¦ AccountName=n;AccountKey=@==;
psql --password @ ¦ tool --token=@ run ¦ mysqldump -u me -p@ ¦ sshpass -p @ scp ¦ docker login -u me -p @
curl -u me:@ x
redis-cli -a @ ¦ SMTP_PASS=@ ¦ SIGNING_KEY=@ ¦ passwd   = @ ¦ 'secret' => '@' ¦ api_key: str = "@"
<passphrase>@</passphrase>
{"auth":"@"} ¦ _authToken=@ ¦ machine m login me password @ ¦ ALTER USER me IDENTIFIED BY '@' ¦ ENV API_KEY @
environ["TOKEN"] = "@" ¦ define('DB_PASSWORD', '@') ¦ <add key="ApiKey" value="@"/> ¦ - name: API_TOKEN\n  value: @
get(url, auth=("me", "@")) ¦ db:5432:main:me:@ ¦ glrt-@ ¦ 123456789:@abcdefghijklmno ¦ sq0csp-@01234567890123456789012
DB_PASSWORD_PROD=@ ¦ "api_keys": ["@"] ¦ password: Optional[str] = r"@" ¦ password = SecretStr("@") ¦ stripeKey = "@"
**Password:** @ ¦ password:\n  @ ¦ /map?key=@ ¦ PresharedKey = @ ¦ me:@\100tcp(db)/main
"""


@pytest.mark.parametrize("form", re.split(" ¦ |\n", FORMS.strip()))
def test_a_secret_is_found_in_plain_text_and_inside_json(form):
    rng, masker = random.Random(form), Masker()
    for _ in range(30):
        secret = "".join(rng.choices(string.ascii_letters + string.digits, k=20))
        text = "x" * rng.randrange(2100) + "\n" + form.replace("@", secret).encode().decode("unicode_escape")
        inside = masker.mask_values(json.dumps({"command": text}))
        assert secret[:10] not in masker.mask(text) + json.loads(inside)["command"]
        assert secret[10:] not in masker.mask(text) + inside


@pytest.mark.parametrize("name", ["token", "accessToken", "client-secret", "passphrase", "DB_PASS", "Cookie"])
def test_arguments_are_masked_alike_as_values_and_as_json_text(name):
    arguments, masked = {name: 'Zq81"x\\LmPd03', "n": "é"}, {name: "[masked]", "n": "é"}
    assert Masker().mask_values(arguments) == json.loads(Masker().mask_values(json.dumps(arguments))) == masked


@pytest.mark.parametrize("prefix", ["", "+", "key.pem:12:", "    12\t"])
@pytest.mark.parametrize("end", ["", "-----END PRIVATE KEY-----"])
def test_a_private_key_is_masked_whatever_stands_before_its_lines_and_takes_nothing_with_it(prefix, end):
    lines = ["-----BEGIN " + "PRIVATE KEY-----", "MIIEvQ3B" * 8, "Zk9+aaQ/" * 8, "q7Rt1w==", end]
    masked = Masker().mask("".join(f"{prefix}{line}\n" for line in lines) + "The next file")
    assert masked.endswith("\nThe next file") and not re.search("MIIE|Zk9|q7Rt", masked)


@pytest.mark.parametrize(
    "around",
    [lambda s: ["mysql", "--password", s], lambda s: [["x-api-key", s]], lambda s: {"Name": "TOKEN", "Value": s}],
)
def test_a_secret_is_known_by_the_name_beside_it(around):
    assert Masker().mask_values(around("Zq81xLmPd03")) == around("[masked]")


def test_json_text_stays_json():
    arguments = {"content": 'prompt="Enter password: "\nx = 1\n', "path": "login.py"}
    assert json.loads(Masker().mask_values(json.dumps(arguments)))["path"] == "login.py"
    assert "Zq81" not in Masker().mask_values('{"token": "Zq81xLmPd03", "token": null}')


def written_back(placeholders, text):
    return restored(placeholders.mask(text), placeholders.secrets)


@settings(max_examples=500)
@given(st.lists(st.lists(st.sampled_from([*PIECES, "password=", "[masked:1]", "[masked:2]"])).map("".join), max_size=3))
def test_whatever_is_read_can_be_written_back(texts):
    placeholders = Placeholders(Masker())
    assert [written_back(placeholders, text) for text in texts] == texts


def test_no_file_of_the_standard_library_is_changed_by_a_read_and_a_write():
    root, placeholders = Path(sysconfig.get_path("stdlib")), Placeholders(Masker())
    for file in (each for each in root.rglob("*.py") if "site-packages" not in each.parts):
        assert written_back(placeholders, text := file.read_text(errors="replace")) == text
    assert placeholders.secrets


def test_masking_leaves_the_programs_warnings_on():
    code = "import warnings, tracelake.core.masking as m; m.Masker().mask('x'); warnings.warn('still heard')"
    assert "still heard" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.parametrize("around", ["iam:CreateAccessKey {}", '"secret": "{}"', "DB_PASSWORD={}", "{}"])
@pytest.mark.parametrize(
    "rest", ["iam::123456789012:user/a1", "secretsmanager:eu-west-1:123456789012:secret:db-Ab12Cd"]
)
def test_an_arn_is_no_secret(around, rest):
    assert Masker([], []).mask(text := around.format(f"arn:aws:{rest}")) == text
