#include <cstdio>

int main() {
    long long *volatile count = nullptr;
    scanf("%lld", count);
}
