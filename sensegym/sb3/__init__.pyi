from .models import ModelScheduler as ModelScheduler
from .network import NetworkScheduler as NetworkScheduler
from .vec_env import make_vec_env as make_vec_env
