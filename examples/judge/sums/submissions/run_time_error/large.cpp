#include <cstdio>
#include <vector>

int main() {
    std::vector<char> table(200 << 20, 1);
    return table[getchar()];
}
