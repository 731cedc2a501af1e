"""The `visdom` command would download scripts for the browser first."""

import os
import sys

from visdom.server.defaults import DEFAULT_ENV_PATH
from visdom.server.run_server import start_server
from visdom.utils.server_utils import hash_password, set_cookie

os.makedirs(DEFAULT_ENV_PATH, exist_ok=True)
set_cookie("a secret of the tests")
password = hash_password(hash_password(os.environ["VISDOM_PASSWORD"]))
login = {"username": os.environ["VISDOM_USERNAME"], "password": password}
start_server(port=int(sys.argv[1]), base_url="", env_path=DEFAULT_ENV_PATH, bind_local=True, user_credential=login)
